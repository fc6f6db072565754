"""Check that other programs answer from an export of SmolLM2 as we do.

A few steps of SFT teach a format, under a system prompt that is awkward to quote. Each program is
then sent the held-out questions alone, and decodes greedily. Name the programs that you have:

    python benchmarks/exports.py --transformers-4 FOLDER --ollama COMMAND --vllm COMMAND

FOLDER is from `pip install --target FOLDER 'transformers==4.57.*'`. The servers listen on loopback.
"""

import argparse
import json
import math
import os
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import requests
import yaml
from running import python, ray_rlhf, write_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = 'You file "orders" as {{ cards }}.\nBe brief\u00a0\\ exact: """ 100%}'
NAMES = ["Ada", "Boris", "Chen", "Dora", "Emil", "Farah", "Gus", "Hana", "Ivan", "Jun"]
GOODS = ["apples", "nails", "lamps", "ropes", "chairs", "pens", "eggs", "maps", "coats", "cups"]
TOKENS = 16
IN_TRANSFORMERS = f"""
import json, sys, transformers as hf
tokenizer = hf.AutoTokenizer.from_pretrained(sys.argv[1], padding_side="left")
model = hf.AutoModelForCausalLM.from_pretrained(sys.argv[1])
chats = [[{{"role": "user", "content": question}}] for question in sys.argv[2:]]
inputs = tokenizer.apply_chat_template(
    chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
)
output = model.generate(**inputs, max_new_tokens={TOKENS})[:, inputs.input_ids.shape[1] :]
print(json.dumps([hf.__version__, tokenizer.batch_decode(output, skip_special_tokens=True)]))
"""


def orders():
    """Each question is different."""
    rng = random.Random(0)
    pairs = rng.sample([(name, good) for name in NAMES for good in GOODS], 96)
    for name, good in pairs:
        count = rng.randint(2, 9)
        prompt = f"{name} wants {count} {good}, and one more."
        yield {"prompt": prompt, "completion": f"item={good}; count={count + 1}; for={name}"}


def train_and_export(out, rows, steps):
    settings = {
        "model": {"name": MODEL, "num_layers_unfrozen": 8, "dtype": "float32"},
        "data": {"train": str(write_rows(out / "rows.jsonl", rows)), "system_prompt": SYSTEM},
        "algorithm": {"name": "sft"},
        "train": {"steps": steps, "batch_size": 8, "learning_rate": 2e-3},
        "cluster": {"inline": True},
        "output_dir": str(out / "run"),
    }
    (out / "run.yaml").write_text(yaml.safe_dump(settings))
    ray_rlhf("train", out / "run.yaml")
    ray_rlhf("export", out / "run", out / "export")


def ours(source, questions):
    options = "--temperature", 0, "--max-new-tokens", TOKENS, "--json"
    lines = ray_rlhf("generate", source, *questions, *options).splitlines()
    return [json.loads(line)["response"] for line in lines]


def in_transformers(export, questions, **environment):
    printed = python("-c", IN_TRANSFORMERS, export, *questions, **environment)
    version, answers = json.loads(printed.splitlines()[-1])
    return f"transformers {version}", answers


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def ask(url, **body):
    with requests.Session() as session:
        session.trust_env = False  # no proxy
        reply = session.request("POST" if body else "GET", url, json=body or None, timeout=600)
    reply.raise_for_status()
    return reply.json()


@contextmanager
def serving(command, port, log, environment):
    """The server's URL, once it answers."""
    with log.open("w") as file:
        server = subprocess.Popen(
            command, env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        url = f"http://127.0.0.1:{port}"
        while server.poll() is None:
            with suppress(requests.ConnectionError):
                ask(f"{url}/v1/models")
                break
            time.sleep(1)
        else:
            sys.exit(f"{command[0]} ended; see {log}")
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def chat(url, questions):
    request = {"model": "export", "temperature": 0, "max_tokens": TOKENS}
    replies = (
        ask(f"{url}/v1/chat/completions", **request, messages=[{"role": "user", "content": text}])
        for text in questions
    )
    return [reply["choices"][0]["message"]["content"] for reply in replies]


def in_ollama(command, export, questions):
    port, out = free_port(), export.parent
    environment = os.environ | {
        "HOME": str(out),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_MODELS": str(out / "ollama"),
        "OLLAMA_NO_CLOUD": "1",
    }
    with serving([command, "serve"], port, out / "ollama.log", environment) as url:
        create = [command, "create", "export", "-f", export / "Modelfile"]
        subprocess.run(create, env=environment, check=True, capture_output=True)
        check_ollamas_prompts(url, export)
        return "Ollama " + ask(f"{url}/api/version")["version"], chat(url, questions)


def check_ollamas_prompts(url, export):
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(export)
    for roles in ("user", "user assistant user", "system user assistant user"):
        turns = [{"role": role, "content": f"Turn {n}"} for n, role in enumerate(roles.split())]
        request = {"model": "export", "messages": turns, "_debug_render_only": True}
        prompt = ask(f"{url}/api/chat", **request)["_debug_info"]["rendered_template"]
        if prompt != tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True
        ):
            sys.exit(f"Ollama's prompt is not the chat template's: {prompt!r}")


def in_vllm(command, export, questions):
    port = free_port()
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(command).parent), *os.get_exec_path()]),
        "HF_HUB_OFFLINE": "1",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    line = [command, "serve", export, "--host=127.0.0.1", f"--port={port}", "--enforce-eager"]
    line += ["--served-model-name=export", "--max-model-len=256", "--dtype=float32"]
    with serving(line, port, export.parent / "vllm.log", environment) as url:
        return "vLLM " + ask(f"{url}/version")["version"], chat(url, questions)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transformers-4", help="a folder that has transformers 4")
    parser.add_argument("--ollama", help="Ollama's command")
    parser.add_argument("--vllm", help="vLLM's command")
    parser.add_argument("--steps", type=int, default=14, help="few, so that some answers are wrong")
    parser.add_argument("--out", type=Path, default=Path("runs/exports"))
    options = parser.parse_args()

    rows, out = list(orders()), options.out.resolve()
    train_and_export(out, rows[32:], options.steps)
    export, questions = out / "export", [row["prompt"] for row in rows[:32]]
    own = ours(out / "run", questions)

    def score(answers):
        right = [text == row["completion"] for text, row in zip(answers, rows[:32], strict=True)]
        return sum(right) / len(right)

    def show(name, answers, exact=True):
        """Whether the answers are ours or, if they need not be, the score is within noise."""
        same = sum(first == second for first, second in zip(answers, own, strict=True))
        print(f"| {name} | {score(answers):.3f} | {same} of {len(own)} |", flush=True)
        noise = 2 * math.sqrt(score(own) * (1 - score(own)) / len(own))
        return same == len(own) if exact else abs(score(answers) - score(own)) <= noise

    print("| program | score | answers equal to ours |\n| --- | --- | --- |")
    passed = [show("ray-rlhf", own), show(*in_transformers(export, questions))]
    if options.transformers_4:
        passed.append(show(*in_transformers(export, questions, PYTHONPATH=options.transformers_4)))
    if options.ollama:
        passed.append(show(*in_ollama(options.ollama, export, questions), exact=False))
    if options.vllm:
        passed.append(show(*in_vllm(options.vllm, export, questions), exact=False))
    sys.exit(0 if all(passed) and score(own) else 1)


if __name__ == "__main__":
    main()
