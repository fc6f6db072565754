"""Time ray-rlhf on Ray, and then TRL, on the same work. Prints a Markdown table."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from running import metrics, python, ray_rlhf

from ray_rlhf.hardware import probe

HERE = Path(__file__).resolve().parent
TRL = {"ppo": "1.12.0", "grpo": "1.20.0"}  # 1.12.0 is the last release with PPO


def ours(settings):
    """Each step's metrics but the first's, which warms up."""
    with tempfile.TemporaryDirectory() as run:
        ray_rlhf("train", *settings, f"output_dir={run}")
        return metrics(run)[1:]


def theirs(settings, version):
    package = HERE / ".peers" / f"trl-{version}"
    if not package.exists():
        python("-m", "pip", "install", "--no-deps", "--target", package, f"trl=={version}")
    output = python(
        HERE / "trl_peer.py", *settings, PYTHONPATH=str(package), HF_HUB_DISABLE_TELEMETRY="1"
    )
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", default=HERE.parent / "configs/data/prompts_train.jsonl")
    parser.add_argument("--workloads", nargs="+", choices=TRL, default=list(TRL))
    fastest = "bfloat16" if probe().native_bfloat16 else "float32"
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default=fastest)
    parser.add_argument("--steps", type=int, default=4, help="at least 2")
    args = parser.parse_args()

    print(
        "| workload | dtype | TRL, s | ours, s | speed | sample / score / learn, s "
        "| TRL, GiB | our learner, GiB |"
    )
    print("| --- " * 8 + "|")
    for name in args.workloads:
        settings = [
            HERE / "workloads" / f"{name}.yaml",
            f"data.train={args.prompts}",
            f"model.dtype={args.dtype}",
            f"train.steps={args.steps}",
        ]
        steps, peer = ours(settings), theirs(settings, TRL[name])
        step, *phases = (
            median(line[f"time/{phase}"] for line in steps)
            for phase in ("step", "rollout", "reward", "learn")
        )
        peer_step = median(peer["seconds"])
        memory = "memory/peak_gpu_gb" if probe().cuda else "memory/peak_gb"
        print(
            f"| {name} | {args.dtype} | {peer_step:.1f} | {step:.1f} | {peer_step / step:.1f}× "
            f"| {' / '.join(f'{seconds:.1f}' for seconds in phases)} "
            f"| {peer[memory]:.1f} | {steps[-1][memory]:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
