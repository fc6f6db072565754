"""Time a random model on this machine's GPU: beside `generate` with PEFT, and TRL and vLLM.

It downloads nothing. A peer that is not installed is left out. Prints a Markdown table.
"""

import argparse
import gc
import json
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import torch
import yaml
from running import metrics, python, ray_rlhf, write_rows
from versus_trl import HERE, steps_of_trl

from ray_rlhf.commands.doctor import speed
from ray_rlhf.commands.doctor.random_policy import RandomPolicy, settings, write_random_model
from ray_rlhf.config.base import with_values
from ray_rlhf.config.to_specs import model_spec
from ray_rlhf.core import notices
from ray_rlhf.models.loading.saving import save_result
from ray_rlhf.models.policy import Policy
from ray_rlhf.reporting.library_logs import LibraryLogs

# Without these, vLLM reports its use, and opens a socket to a public address to learn its own.
VLLM_GUARD = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}


def in_this_process(config, prompts, folder):
    random_policy = RandomPolicy(config, Policy(model_spec(config), learning=True))
    save_result(random_policy.policy, folder / "adapter")
    yield "sampling", "ours", speed.sampling_speed(random_policy, prompts)
    random_policy.sampler.release()
    yield "forward and backward", "ours", speed.learning_speed(random_policy, prompts)
    del random_policy
    gc.collect()
    compiled = with_values(config, {"rollout.compile": True, "learner.compile": True})
    random_policy = RandomPolicy(compiled, Policy(model_spec(compiled), learning=True))
    ours = "ours, with torch.compile"
    yield "sampling", ours, speed.sampling_speed(random_policy, prompts)
    random_policy.sampler.release()
    yield "forward and backward", ours, speed.learning_speed(random_policy, prompts)
    yield "sampling", "`generate` with PEFT", speed.generate_speed(random_policy, prompts)


def of_vllm(config, prompts, folder, interpreter):
    job = {
        "model": config.model.name,
        "dtype": config.model.dtype,
        "adapter": str(folder / "adapter"),
        "rank": config.lora.rank,
        "prompts": prompts,
        "group": config.group_size,
        "tokens": config.rollout.max_new_tokens,
    }
    (folder / "vllm.json").write_text(json.dumps(job))
    python(HERE / "vllm_peer.py", folder / "vllm.json", interpreter=interpreter, **VLLM_GUARD)
    yield "sampling", "vLLM", json.loads((folder / "vllm.json").read_text())["speed"]


def whole_steps(config, prompts, folder):
    """GRPO with no KL penalty. Tokens are those of the responses."""
    rows = [{"prompt": " ".join(f"t{token}" for token in ids)} for ids in prompts]
    batch, tokens = len(prompts) * config.group_size, config.rollout.max_new_tokens
    given = {
        "model": {"name": config.model.name, "dtype": config.model.dtype},
        "data": {"train": str(write_rows(folder / "prompts.jsonl", rows))},
        "algorithm": {"name": "grpo", "kl_coef": 0},
        "rollout": {"max_new_tokens": tokens, "samples_per_prompt": config.group_size},
        "rewards": [{"type": "function", "path": f"{HERE}/workloads/digits.py:share"}],
        "train": {"steps": 4, "batch_size": batch, "learning_rate": 1e-5},
    }
    (file := folder / "grpo.yaml").write_text(yaml.safe_dump(given))
    ray_rlhf("train", file, f"output_dir={folder}/run", "cluster.inline=true")
    ours = metrics(folder / "run")[1:]
    rates = (batch * one["response/length"] / one["time/step"] for one in ours)
    yield "a step of GRPO", "ours", median(rates)
    if find_spec("trl"):
        theirs = list(steps_of_trl([file]))[1:]
        rates = (batch * one["completions/mean_length"] / one["time/step"] for one in theirs)
        yield "a step of GRPO", "TRL", median(rates)


def show(results):
    for work, engine, rate in results:
        print(f"| {work} | {engine} | {rate:,.0f} |", flush=True)
        for notice in notices.take():
            print(notice, file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=speed.SHAPES, default="1.5B")
    parser.add_argument("--rows", type=int, default=64, help="in groups of 8")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=256)
    found = sys.executable if find_spec("vllm") else None
    parser.add_argument("--vllm-python", default=found, help="of an environment that has vLLM")
    args = parser.parse_args()

    print(", ".join(f"{name} {value}" for name, value in speed.machine().items()))
    print("\n| work | by | tokens a second |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch, LibraryLogs().capturing():
        folder, prompts = Path(scratch), speed.random_prompts(args.rows, args.prompt_tokens)
        model = write_random_model(folder / "model", "llama", **speed.SHAPES[args.size])
        config = settings(model, f"rollout.max_new_tokens={args.new_tokens}")
        show(in_this_process(config, prompts, folder))
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        show(whole_steps(config, prompts, folder))
        if args.vllm_python:
            show(of_vllm(config, prompts, folder, args.vllm_python))


if __name__ == "__main__":
    main()
