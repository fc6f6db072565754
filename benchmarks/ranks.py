"""Every number of ranks under every ZeRO stage, on Ray, against the inline run."""

import argparse
from itertools import product
from pathlib import Path

from running import ray_rlhf
from tiny_runs import gaps, prepare


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="runs/ranks")
    out = parser.parse_args().out.resolve()
    config = prepare(out)
    ray_rlhf("train", config, f"output_dir={out}/inline", "cluster.inline=true")
    print("| ranks | ZeRO | rollout workers | adapter | grad_norm |\n" + "| --- " * 5 + "|")
    for ranks, stage in product((1, 2, 3), range(4)):
        samplers, run = 1 + (ranks + stage) % 2, out / f"{ranks}-{stage}"
        learner = f"learner={{workers: {ranks}, zero_stage: {stage}, micro_batch_tokens: 30}}"
        ray_rlhf("train", config, f"output_dir={run}", learner, f"rollout.workers={samplers}")
        adapter, norm = gaps(run, out / "inline")
        print(f"| {ranks} | {stage} | {samplers} | {adapter:.1e} | {norm:.1e} |", flush=True)


if __name__ == "__main__":
    main()
