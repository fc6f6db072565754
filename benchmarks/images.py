"""Train the recipe `vision_counting` on Ray, and then time TRL's step on the same work."""

import argparse
import tempfile
import time
from statistics import median

from running import metrics, ray_rlhf
from versus_trl import their_fastest

RECIPE = "vision_counting"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-dtypes", nargs="*", default=["bfloat16", "float32"])
    parser.add_argument("--only-trl", action="store_true")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    if not args.only_trl:
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            ray_rlhf("train", RECIPE, f"output_dir={folder}/run", *args.overrides)
            minutes, lines = (time.perf_counter() - began) / 60, metrics(f"{folder}/run")
        for line in (line for line in lines if "eval/reward" in line):
            print("step {step}: {eval/reward:.3f} ± {eval/reward_stderr:.3f}".format_map(line))
        for name in "time/step", "time/rollout", "time/learn":
            print(f"{name}: {median(line[name] for line in lines if name in line):.1f} s")
        print(f"the whole command: {minutes:.1f} minutes", flush=True)
    if args.trl_dtypes:
        seconds, dtype, _ = their_fastest(
            [RECIPE, "train.steps=2", *args.overrides], args.trl_dtypes
        )
        print(f"TRL's step: {seconds:.1f} s in {dtype}")


if __name__ == "__main__":
    main()
