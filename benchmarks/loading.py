"""Time `ray-rlhf data`, which checks and tokenises every row as `train` does, on growing files."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from running import write_rows

WORDS = ["the", "film", "was", "good", "and", "a", "story", "of", "sea", "is", "not", "so", "long"]


def rows(count):
    rng = random.Random(0)
    for _ in range(count):
        prompt, response = (" ".join(rng.choices(WORDS, k=size)) for size in (10, 30))
        yield {"prompt": prompt, "completion": f" {response}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[100, 100_000, 1_000_000])
    parser.add_argument("--set", nargs="+", default=[], help="settings, such as model.name=...")
    args = parser.parse_args()
    print("| rows | seconds | peak GiB |\n| --- | --- | --- |")
    for count in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            data = write_rows(Path(folder, "rows.jsonl"), rows(count))
            settings = "sft_sentiment", f"data.train={data}", *args.set
            command, began = [sys.executable, "-m", "ray_rlhf", "data", *settings], perf_counter()
            _, status, used = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit("ray-rlhf data failed")
        seconds, peak = perf_counter() - began, used.ru_maxrss / 2**20
        print(f"| {count:,} | {seconds:.0f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
