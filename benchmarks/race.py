"""Reward against steps, for ray-rlhf and TRL: the same objective and learning rate, in float32."""

import argparse
import json
from pathlib import Path
from statistics import fmean, mode

import transformers as hf
from running import metrics, ray_rlhf, write_rows
from versus_trl import HERE, theirs

OBJECTIVE, WINDOW, EVERY = 0.8, 3, 5
MODEL = "distilbert/distilgpt2"
SETTINGS = [  # what differs from the `grpo` workload
    f"model.name={MODEL}",
    "model.dtype=float32",
    "rollout.max_new_tokens=12",
    "train.batch_size=32",
    "algorithm.minibatch_size=32",
    "train.learning_rate=2e-3",  # what `auto` chooses for these two blocks
]


def ours(settings, folder):
    """Each step's reward, and its KL for a response by TRL's estimate."""
    ray_rlhf("train", *settings, f"output_dir={folder}", "cluster.inline=true")
    return [[s["reward/mean"], s["loss/kl"] * s["response/length"]] for s in metrics(folder)]


def trl(settings, _):
    return [[s["reward"], s["kl"] * s["completions/mean_length"]] for s in theirs(settings)]


def of_one_length(prompts, path):
    """TRL pads prompts on the left, which shifts gpt2's positions when it computes log-probs."""
    rows = [json.loads(line) for line in Path(prompts).read_text().splitlines()]
    ids = hf.AutoTokenizer.from_pretrained(MODEL)([row["prompt"] for row in rows]).input_ids
    usual = mode(map(len, ids))
    return write_rows(path, [row for row, own in zip(rows, ids, strict=True) if len(own) == usual])


def curve(trainer, seed, args):
    """Means over the last few steps. A finished run is saved, so the race can be resumed."""
    name = f"{trainer.__name__}-{seed}-{args.steps}"
    if not (saved := args.out / f"{name}.jsonl").exists():
        prompts = of_one_length(args.prompts, args.out / f"{name}-prompts.jsonl")
        own = f"data.train={prompts}", f"seed={seed}", f"train.steps={args.steps}"
        write_rows(saved, trainer([HERE / "workloads/grpo.yaml", *SETTINGS, *own], args.out / name))
    steps = [json.loads(line) for line in saved.read_text().splitlines()]
    windows = (steps[max(end - WINDOW, 0) : end] for end in range(1, len(steps) + 1))
    return [[*map(fmean, zip(*window, strict=True))] for window in windows]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", default=HERE.parent / "configs/data/prompts_train.jsonl")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--out", type=Path, default=Path("runs/race"))
    args = parser.parse_args()
    shown = range(EVERY, args.steps + 1, EVERY)
    heads = [
        "trainer",
        "seed",
        *(f"step {step}" for step in shown),
        f"steps to {OBJECTIVE}",
        "last KL",
    ]
    print(f"| {' | '.join(heads)} |\n" + "| --- " * len(heads) + "|")
    for name, trainer in ("TRL", trl), ("ours", ours):
        for seed in range(args.seeds):
            rewards, kls = zip(*curve(trainer, seed, args), strict=True)
            arrival = next(
                (at for at, one in enumerate(rewards, 1) if one >= OBJECTIVE), "not reached"
            )
            cells = [name, seed, *(f"{rewards[at - 1]:.2f}" for at in shown), arrival]
            print(f"| {' | '.join(map(str, cells))} | {kls[-1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
