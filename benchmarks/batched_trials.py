"""Time sweeps of eight trials on SmolLM2, on Ray: GRPO in one batch and in turn, TRL, and DPO."""

import argparse
import json
import tempfile
import time
from itertools import pairwise, product
from pathlib import Path

from running import metrics, ray_rlhf, write_rows
from versus_trl import theirs

from ray_rlhf.config.data import DataSource
from ray_rlhf.data.rows import read_rows

SPACE = {"lora.rank": [4, 16], "lora.alpha": [8, 32], "model.num_layers_unfrozen": [2, 4]}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def sweep(folder, name, base, *overrides):
    """Its seconds, and each trial's steps."""
    space = {dotted: {"choice": values} for dotted, values in SPACE.items()}
    settings = {"base": base, "search": "grid", "scheduler": "none", "metric": "loss"}
    settings |= {"space": space, "output_dir": str(folder / name)}
    (path := folder / f"{name}.yaml").write_text(json.dumps(settings))
    began = time.perf_counter()
    ray_rlhf("sweep", path, *overrides)
    return time.perf_counter() - began, list(map(metrics, sorted(folder.glob(f"{name}/trials/*"))))


def total(trials, name):
    return sum(step.get(name, 0) for steps in trials for step in steps)


def grpo_settings(folder, problems, steps):
    return {
        "model": {"name": MODEL},
        "data": {"train": str(write_rows(folder / "problems.jsonl", problems[:256]))},
        "algorithm": {"name": "grpo", "kl_coef": 0.04},
        "rollout": {"max_new_tokens": 96, "samples_per_prompt": 8},
        "rewards": [{"type": "math"}],
        "train": {"steps": steps, "batch_size": 16, "learning_rate": 1e-4},
    }


def grpo(folder, problems, args):
    for size in "auto", 1:
        base = grpo_settings(folder, problems, args.steps)
        seconds, trials = sweep(folder, f"grpo-{size}", base, f"batch_trials={size}")
        figures = ("rollout/decode_steps", "time/rollout", "time/learn", "time/step")
        totals = ", ".join(f"{name} {total(trials, name):.0f}" for name in figures)
        print(
            f"batch_trials={size}: {seconds:.0f} s; over {len(trials)} trials, {totals}", flush=True
        )


def trl(folder, problems, args):
    """Only its steps count, and not its eight starts."""
    (path := folder / "trl.yaml").write_text(
        json.dumps(grpo_settings(folder, problems, args.steps))
    )
    for point in product(*SPACE.values()):
        own = [f"{dotted}={value}" for dotted, value in zip(SPACE, point, strict=True)]
        steps = theirs([str(path), f"model.dtype={args.trl_dtype}", *own])
        print("TRL with", *own, "took", *(f"{step['time/step']:.1f}" for step in steps), flush=True)


def dpo(folder, problems, args):
    """A pair is a problem with its own solution, and with the next one's. There is one epoch."""
    pairs = [
        {"prompt": row["question"], "chosen": row["answer"], "rejected": other["answer"]}
        for row, other in pairwise(problems[: args.pairs + 1])
    ]
    base = {
        "model": {"name": MODEL},
        "data": {"train": str(write_rows(folder / "pairs.jsonl", pairs))},
        "algorithm": {"name": "dpo"},
        "train": {"batch_size": 16},
    }
    seconds, trials = sweep(folder, "dpo", base)
    each = (f"{total([steps], 'time/step'):.0f}" for steps in trials)
    print(f"DPO: {seconds:.0f} s; the trials' steps took", *each, flush=True)


def main():
    known = {part.__name__: part for part in (grpo, trl, dpo)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", default="openai/gsm8k", help="a hub id, or its train.jsonl")
    parser.add_argument("--parts", nargs="+", choices=known, default=list(known))
    parser.add_argument("--steps", type=int, default=2, help="of GRPO")
    parser.add_argument("--pairs", type=int, default=64, help="for DPO")
    parser.add_argument("--trl-dtype", default="bfloat16")
    args = parser.parse_args()
    source = DataSource(path=args.gsm8k, subset=None if Path(args.gsm8k).exists() else "main")
    problems = [row.values for row in read_rows(source, ("train",))]
    with tempfile.TemporaryDirectory() as folder:
        for name in args.parts:
            known[name](Path(folder), problems, args)


if __name__ == "__main__":
    main()
