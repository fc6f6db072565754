"""Each process's memory, and the object store's, over a long run of a tiny model on Ray."""

import argparse
import re
import sys
import time
from pathlib import Path

import psutil
from tiny_runs import prepare, start, step_reached

ROLES = ("learner-0", "rollout-0", "scorer-0", "ray_train")


def mebibytes(driver, run):
    """The object store is shared memory, whose pages count once they have been written."""
    named = {"driver": driver}
    for role in ROLES:
        log = run / f"logs/{role}.log"
        log = (
            log if log.exists() else next(run.parent.glob(f"*/logs/{log.name}"))
        )  # a sweep's first
        pid = re.search(r"process (\d+) on", log.read_text())[1]
        named[role] = psutil.Process(int(pid))
    named |= {p.name(): p for p in driver.children() if p.name() in ("raylet", "gcs_server")}
    sizes = {name: p.memory_info().rss - p.memory_info().shared for name, p in named.items()}
    files = Path(f"/proc/{named['raylet'].pid}/fd").iterdir()
    store = [file.stat().st_blocks * 512 for file in files if "plasma" in str(file.resolve())]
    return {name: size / 2**20 for name, size in (sizes | {"object store": sum(store)}).items()}


def print_sizes(unit, count, sizes, first):
    if first:
        print(f"| {unit} | {' | '.join(sizes)} |\n" + "| --- " * (len(sizes) + 1) + "|")
    print(f"| {count} | {' | '.join(f'{size:.0f}' for size in sizes.values())} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--out", type=Path, default="runs/endurance", help="a new folder")
    args = parser.parse_args()
    out = args.out.resolve()
    out.mkdir(parents=True)
    # Large enough for weights and samples to go through the object store.
    settings = "rollout.max_staleness=1", "lora.rank=32", f"train.steps={args.steps + 50}"
    run = out / "run"
    driver = start(prepare(out), run, *settings)
    for number, step in enumerate(args.steps * tenth // 10 for tenth in (1, 4, 7, 10)):
        while step_reached(run) < step:
            if driver.poll() is not None:
                sys.exit(f"the run ended with status {driver.returncode}")
            time.sleep(0.2)
        print_sizes("step", step, mebibytes(psutil.Process(driver.pid), run), first=not number)
    driver.wait()


if __name__ == "__main__":
    main()
