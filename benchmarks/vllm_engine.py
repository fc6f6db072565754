"""Train through a real vLLM server, as a user would. Each trial prints one line.

python benchmarks/vllm_engine.py [--command .venv-vllm/bin/vllm] [TRIAL ...]
"""

import argparse
import ipaddress
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from statistics import fmean
from tempfile import mkdtemp
from unittest.mock import patch

import peft
import psutil
import requests
import torch
import yaml
from running import metrics, write_rows
from tiny_runs import REWARD, kit, start, step_reached, tiny

from tests.cluster.rig import Rig

ROOT = Path(__file__).resolve().parent.parent
MARK = "RAY_RLHF_TRIAL"  # inherited by every process of a run
DTYPE = "bfloat16" if torch.cuda.is_available() else "float32"  # vLLM's LoRA on a GPU has 16 bits


def prepare(out, command):
    write_rows(out / "prompts.jsonl", [{"prompt": prompt} for prompt in kit.PROMPTS])
    write_rows(out / "eval.jsonl", [{"prompt": prompt} for prompt in kit.EVAL_PROMPTS])
    (out / "reward.py").write_text(REWARD)
    sizes = dict(hidden_size=128, intermediate_size=128, initializer_range=0.05)  # heads of 32
    settings = {
        "model": {"name": tiny.language_model(out / "model", "llama", **sizes), "dtype": DTYPE},
        "lora": {"rank": 8},
        "data": {"train": "prompts.jsonl", "eval": "eval.jsonl", "max_prompt_tokens": 128},
        "algorithm": {"name": "grpo"},
        "rollout": {"engine": "vllm", "max_new_tokens": 8, "vllm": {"command": command}},
        "rewards": [{"type": "function", "path": "reward.py:vowels"}],
        "train": {"steps": 5, "batch_size": 32, "learning_rate": 3e-3},
    }
    (out / "tiny.yaml").write_text(yaml.safe_dump(settings))


def processes(run):
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK) == str(run) and process.pid != os.getpid():
                yield process


def server_of(run):
    """The API process, and those below it that compute."""
    (server,) = (p for p in processes(run) if "serve" in p.cmdline() and os.getsid(p.pid) == p.pid)
    return server, [one for one in server.children(recursive=True) if "VLLM" in one.name()]


def beyond_loopback(server):
    ends = (
        end.ip
        for process in (server, *server.children(recursive=True))
        for connection in process.net_connections()
        for end in (connection.laddr, connection.raddr)
        if end
    )
    return [ip for ip in ends if not ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback]


def train(out, name, *overrides, at=None, status=0):
    """`at` has what to do when the run reaches each of some steps."""
    run, at = out / name, dict(at or {})
    os.environ[MARK] = str(run)
    driver = start(out / "tiny.yaml", run, *overrides)
    del os.environ[MARK]
    while driver.poll() is None:
        if at and step_reached(run) >= min(at):
            at.pop(min(at))(run, driver)
        time.sleep(0.05)
    printed = Path(f"{run}.txt").read_text()
    if driver.returncode != status or at:
        sys.exit(f"{name} ended with status {driver.returncode}:\n{printed}")
    _, left = psutil.wait_procs(list(processes(run)), timeout=60)
    steps = [line for line in metrics(run) if line["step"]]
    rewards, window = [line["reward/mean"] for line in steps], max(len(steps) // 8, 1)
    starts = sum(log.read_text().count(" --port ") for log in run.glob("logs/vllm*.log"))
    print(
        f"{name}: {len(steps)} steps, reward {fmean(rewards[:window]):.2f} -> "
        f"{fmean(rewards[-window:]):.2f}, largest logprob_gap "
        f"{max(line['policy/logprob_gap'] for line in steps):.1e}, {starts} servers started, "
        f"{len(left)} processes left",
        flush=True,
    )


def killed(out, command):
    """On Ray. The API process is killed at step 10, the engine's at 20, and their owner at 30."""

    def kill_api(run, driver):
        server, _ = server_of(run)
        print(f"sockets beyond loopback: {beyond_loopback(server)}")
        server.kill()

    def kill_engine(run, driver):
        server_of(run)[1][0].kill()

    def kill_owner(run, driver):
        server_of(run)[0].parent().kill()

    overrides = "train.steps=40", "rollout.temperature=0.8"
    train(out, "killed", *overrides, at={10: kill_api, 20: kill_engine, 30: kill_owner})


def orphaned(out, command):
    """The driver is killed, with no chance to end the server."""
    at = {2: lambda run, driver: driver.kill()}
    train(out, "orphaned", "train.steps=999", "cluster.inline=true", at=at, status=-signal.SIGKILL)


def interrupted(out, command):
    """Ctrl-C, on Ray."""
    at = {2: lambda run, driver: driver.send_signal(signal.SIGINT)}
    train(out, "interrupted", "train.steps=999", at=at, status=130)


def shared(out, command):
    """Two ZeRO-3 ranks and a server in two shards, on two of Ray's logical GPUs. It sleeps."""
    with closing(Rig()) as rig, patch.dict(os.environ, rig.for_drivers):
        rig.add_node(cpus=4, gpus=2)  # its processes are not among those counted as left
        overrides = ["learner.workers=2", "learner.zero_stage=3", "rollout.vllm.tensor_parallel=2"]
        train(out, "shared", *overrides, f"cluster.address={rig.address}", "model.dtype=float32")
    print(f"it slept {(out / 'shared/logs/vllm-0.log').read_text().count('to fall asleep')} times")


def episodes(out, command):
    """Three turns with stop strings, on top of an adapter of other ranks, in two shards."""
    torch.manual_seed(2)
    lora = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj", "down_proj"])
    lora.init_lora_weights = False
    peft.get_peft_model(tiny.plain(out / "model"), lora).save_pretrained(out / "start")
    overrides = [f"env.path={ROOT}/tests/envs/user_code.py:Vowels", "env.max_tokens=256"]
    overrides += ["model.headers={}", f"model.adapter={out}/start", "rollout.stop=[e, ' s']"]
    train(out, "episodes", *overrides, "rollout.vllm.tensor_parallel=2")


@contextmanager
def own_server(out, command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --dtype {DTYPE} --enable-lora --max-model-len 256"
    options += " --enforce-eager --no-enable-chunked-prefill --gpu-memory-utilization 0.3"
    variables = dict(VLLM_ALLOW_RUNTIME_LORA_UPDATING="1", VLLM_CPU_KVCACHE_SPACE="1")
    variables |= dict(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", HF_HUB_OFFLINE="1")
    variables |= dict(VLLM_CPU_OMP_THREADS_BIND="nobind")
    line = [*shlex.split(command), "serve", out / "model", *options.split()]
    with (out / "server.log").open("w") as log:
        server = subprocess.Popen(line, env=os.environ | variables, stdout=log, stderr=log)
    try:
        while server.poll() is None:
            with suppress(requests.ConnectionError):
                if requests.get(f"http://127.0.0.1:{port}/health").ok:
                    break
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


def joined(out, command):
    """A server of the user's, with top-k and stale samples."""
    with own_server(out, command) as url:
        overrides = "rollout.top_k=20", "rollout.max_staleness=1", "cluster.inline=true"
        train(out, "joined", f"rollout.vllm.urls=[{url}]", *overrides)


def bfloat16(out, command):
    train(out, "bfloat16", "model.dtype=bfloat16", "train.steps=20", "cluster.inline=true")


def smollm2(out, command):
    rows = [{"prompt": [{"role": "user", "content": f"Describe {text}."}]} for text in kit.PROMPTS]
    chats = write_rows(out / "chats.jsonl", rows)
    overrides = ["model.name=HuggingFaceTB/SmolLM2-135M-Instruct", "train.learning_rate=auto"]
    overrides += [f"data.train={chats}", "data.eval=null", "train.batch_size=16"]
    train(out, "smollm2", *overrides, "rollout.max_new_tokens=16")


if __name__ == "__main__":
    every = killed, orphaned, interrupted, shared, episodes, joined, bfloat16, smollm2
    trials = {one.__name__: one for one in every}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--command", default=str(ROOT / ".venv-vllm/bin/vllm"))
    parser.add_argument("trials", nargs="*", default=list(trials), help=", ".join(trials))
    arguments, folder = parser.parse_args(), Path(mkdtemp(prefix="vllm-engine-"))
    print(f"The runs are in {folder}", flush=True)
    prepare(folder, arguments.command)
    for trial in arguments.trials:
        trials[trial](folder, arguments.command)
