"""How soon gpt2 reaches a reward of 0.8: at our default rate, and at the best of three in TRL."""

import argparse
import math
import tempfile
from statistics import fmean

from running import metrics, ray_rlhf
from versus_trl import HERE, theirs

from ray_rlhf import load_config

GOAL, WINDOW, MOST_STEPS = 0.8, 3, 100


def arrival(name, steps, limit=math.inf):
    """`steps` gives each one's seconds, reward and KL. It is left once it cannot beat `limit`."""
    seen, total = [], 0
    for seconds, *figures in steps:
        seen.append(figures)
        reward, kl = map(fmean, zip(*seen[-WINDOW:], strict=True))
        if (total := total + seconds) > limit or reward >= GOAL:
            break
    print(f"| {name} | {len(seen)} | {total:.0f} | {reward:.2f} | {kl:.1f} |", flush=True)
    return total if reward >= GOAL else math.inf


def ours(settings, run):
    """The run is extended by ten steps at a time."""
    for done in range(0, MOST_STEPS, 10):
        ray_rlhf("train", *settings, f"output_dir={run}", f"train.steps={done + 10}")
        for line in metrics(run)[done:]:
            # TRL's KL is this estimate, for each token.
            yield line["time/step"], line["reward/mean"], line["loss/kl"] * line["response/length"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", default=HERE.parent / "configs/data/prompts_train.jsonl")
    parser.add_argument("--rates", nargs="+", default=["3e-3", "1e-3", "3e-4"])
    parser.add_argument("--patience", type=float, default=4, help="for TRL, times our seconds")
    args = parser.parse_args()
    settings = [HERE / "workloads/grpo.yaml", f"data.train={args.prompts}"]
    print("| trainer | steps | seconds | reward | KL |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as run:
        own, best = arrival("ours", ours([*settings, "train.learning_rate=auto"], run)), math.inf
        dtype = f"model.dtype={load_config(f'{run}/config.yaml').model.dtype}"
    for rate in args.rates:
        lines = theirs(
            [*settings, dtype, f"train.learning_rate={rate}", f"train.steps={MOST_STEPS}"]
        )
        steps = (
            (one["time/step"], one["reward"], one["kl"] * one["completions/mean_length"])
            for one in lines
        )
        best = min(best, arrival(f"TRL at {rate}", steps, min(best, args.patience * own)))
        lines.close()
    print(f"{best / own:.1f}× as soon" if best < math.inf else f"over {args.patience}× as soon")


if __name__ == "__main__":
    main()
