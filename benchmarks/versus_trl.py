"""Time ray-rlhf on Ray, and then TRL, on the same work. Prints a Markdown table."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import islice, pairwise
from pathlib import Path
from statistics import median

from floor import floors
from running import metrics, python, ray_rlhf, write_rows

from ray_rlhf import load_config
from ray_rlhf.config.data import DataSource
from ray_rlhf.data.rows import read_rows
from ray_rlhf.hardware import probe

HERE = Path(__file__).resolve().parent
ALL, DPO = "model.num_layers_unfrozen=-1", "algorithm.name=dpo"
WORKLOADS = {  # a file, its data, and what differs from it
    "ppo": ("ppo", "prompts"),
    "grpo": ("grpo", "prompts"),
    "grpo_all": ("grpo", "prompts", ALL),
    "grpo_math": ("grpo_math", "problems"),
    "sft": ("sft", "pairs"),
    "sft_all": ("sft", "pairs", ALL),
    "dpo": ("sft", "pairs", DPO),
    "dpo_all": ("sft", "pairs", DPO, ALL),
}
PHASES = ("rollout", "reward", "learn")


def theirs(settings):
    """TRL's steps, as they end."""
    last_with_ppo = load_config(settings[0], settings[1:]).algorithm.name == "ppo"
    version = "1.12.0" if last_with_ppo else "1.20.0"
    package = HERE / ".peers" / f"trl-{version}"
    if not package.exists():
        python("-m", "pip", "install", "--no-deps", "--target", package, f"trl=={version}")
    variables = os.environ | {"PYTHONPATH": str(package), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, HERE / "trl_peer.py", *settings]
    with (
        (package.parent / "trl.log").open("w") as log,
        subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=log) as peer,
    ):
        try:
            yield from (json.loads(line[5:]) for line in peer.stdout if line.startswith(b"step "))
            if peer.wait():
                sys.exit(f"TRL failed; see {log.name}")
        finally:
            peer.kill()


def write_data(args, folder):
    """A pair is a problem with its own solution, and with the next one's."""
    source = DataSource(path=args.gsm8k, subset=None if Path(args.gsm8k).exists() else "main")
    problems = [row.values for row in islice(read_rows(source, ("train",)), 1024)]
    pairs = [
        {
            "prompt": row["question"],
            "chosen": f" {row['answer']}",
            "rejected": f" {other['answer']}",
        }
        for row, other in pairwise(problems[: 16 * args.steps + 1])
    ]
    write_rows(folder / "problems.jsonl", problems)
    write_rows(folder / "pairs.jsonl", pairs)


def compare(name, args, folder):
    file, data, *changes = WORKLOADS[name]
    rows = args.prompts if data == "prompts" else folder / f"{data}.jsonl"
    settings = [HERE / "workloads" / f"{file}.yaml", f"data.train={rows}", *changes]
    settings += [f"model.dtype={args.dtype}", f"train.steps={args.steps}"]
    ray_rlhf("train", *settings, f"output_dir={folder / name}", "train.log_samples=64")
    own, peer = metrics(folder / name)[1:], list(theirs(settings))[1:]  # the first warms up
    step, peer_step = (median(line["time/step"] for line in steps) for steps in (own, peer))
    cells = [name, args.dtype, f"{peer_step:.1f}", f"{step:.1f}", f"{peer_step / step:.1f}×"]
    phases = share = ""
    if data != "pairs":
        phases = " / ".join(f"{median(line[f'time/{p}'] for line in own):.1f}" for p in PHASES)
        least = zip(list(floors(folder / name))[1:], own, strict=True)
        share = f"{median(floor / line['time/step'] for floor, line in least):.0%}"
    memory = "memory/peak_gpu_gb" if probe().cuda else "memory/peak_gb"
    return [*cells, phases, share, f"{peer[-1][memory]:.1f}", f"{own[-1][memory]:.1f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", default=HERE.parent / "configs/data/prompts_train.jsonl")
    parser.add_argument("--gsm8k", default="openai/gsm8k", help="a hub id, or its train.jsonl")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    fastest = "bfloat16" if probe().native_bfloat16 else "float32"
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default=fastest)
    parser.add_argument("--steps", type=int, default=4, help="at least 2")
    args = parser.parse_args()

    print(
        "| workload | dtype | TRL, s | ours, s | speed | sample / score / learn, s | of the floor "
        "| TRL, GiB | our learner, GiB |"
    )
    print("| --- " * 9 + "|")
    with tempfile.TemporaryDirectory() as folder:
        if any(WORKLOADS[name][1] != "prompts" for name in args.workloads):
            write_data(args, Path(folder))
        for name in args.workloads:
            print(f"| {' | '.join(compare(name, args, Path(folder)))} |", flush=True)


if __name__ == "__main__":
    main()
