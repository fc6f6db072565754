"""What warm trials save, how long passes between them, their memory, and a sweep that is killed."""

import argparse
import csv
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil
import yaml
from endurance import mebibytes, print_sizes
from running import metrics, ray_rlhf
from tiny_runs import identical, prepare

GRID = {"lora.rank": [2, 8], "lora.alpha": [8, 32], "model.num_layers_unfrozen": [1, -1]}
SHORT = {"data.eval": None, "train.steps": 1, "train.batch_size": 8}


def grid(out, base, space, **more):
    choices = {dotted: {"choice": values} for dotted, values in space.items()}
    settings = {"base": str(base), "search": "grid", "scheduler": "none", "space": choices}
    settings["batch_trials"] = 1  # so that the trials end one by one
    path = out / "sweep.yaml"
    path.write_text(yaml.safe_dump(settings | {"output_dir": str(out / "sweep")} | more))
    return path


def endings(*arguments):
    """The sweep's process, each time that a trial has ended."""
    command = [sys.executable, "-u", "-m", "ray_rlhf", "sweep", *arguments]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        yield from (driver for line in driver.stdout if " at step " in line)


def trials(out):
    return sorted(out.glob("sweep/trials/*"))


def saving(out):
    sweep, began = grid(out, prepare(out), GRID), time.monotonic()
    ray_rlhf("sweep", sweep)
    warm, began = time.monotonic() - began, time.monotonic()
    for trial in trials(out):
        ray_rlhf("train", trial / "config.yaml", f"output_dir={out / trial.name}")
    cold, same = time.monotonic() - began, [identical(t, out / t.name) for t in trials(out)]
    print(f"sweep {warm:.0f} s, train {cold:.0f} s: {cold / warm:.1f}×; {sum(same)} identical")


def between(out):
    """From the end of one trial to the end of the next, less its steps. It includes saving."""
    sweep = grid(out, "grpo_sentiment", GRID, settings=SHORT, metric="reward/mean")
    ends = [time.monotonic() for _ in endings(sweep)]
    steps = [metrics(trial)[0]["time/step"] for trial in trials(out)[1:]]
    gaps = [b - a - step for (a, b), step in zip(pairwise(ends), steps, strict=True)]
    print(f"between trials: median {median(gaps):.2f} s, most {max(gaps):.2f} s")


def memory(out):
    """On all of gpt2's blocks, where a model or an adapter that stayed behind would show."""
    space, short = {"seed": list(range(32))}, SHORT | {"model.num_layers_unfrozen": -1}
    sweep = grid(out, "grpo_sentiment", space, settings=short, metric="reward/mean")
    for number, driver in enumerate(endings(sweep), 1):
        if number in (4, 10, 20, 30):
            sizes = mebibytes(driver, trials(out)[number - 1])
            print_sizes("trial", number, sizes, first=number == 4)


def killed(out):
    sweep = grid(out, prepare(out), GRID, settings={"train.steps": 30, "train.checkpoint_every": 2})
    for number, driver in enumerate(endings(sweep), 1):
        if number == 3:
            time.sleep(2)
            driver.kill()
    before = {path: path.stat().st_mtime_ns for t in trials(out)[:3] for path in t.rglob("*")}
    printed = ray_rlhf("sweep", sweep)
    with (out / "sweep/trials.csv").open() as file:
        statuses = [row["status"] for row in csv.DictReader(file)]
    untouched = all(path.stat().st_mtime_ns == written for path, written in before.items())
    ray_rlhf("train", trials(out)[3] / "config.yaml", f"output_dir={out / 'alone'}")
    print(*(line for line in printed.splitlines() if "to run" in line or "Resum" in line), sep="\n")
    print(f"{statuses.count('finished')} finished; the first three untouched: {untouched}")
    print(f"the interrupted one equals train's: {identical(trials(out)[3], out / 'alone')}")


def main():
    known = {trial.__name__: trial for trial in (saving, between, memory, killed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", nargs="+", choices=known, default=list(known))
    parser.add_argument("--out", type=Path, default="runs/sweeps", help="a new folder")
    args = parser.parse_args()
    for name in args.trials:
        (out := args.out.resolve() / name).mkdir(parents=True)
        known[name](out)


if __name__ == "__main__":
    main()
