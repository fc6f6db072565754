"""Kill a run's processes at random times, and compare its end with an unbroken run's."""

import argparse
import os
import random
import re
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from tiny_runs import identical, prepare, start, step_reached

from tests.cluster.rig import Rig, kill_tree, until

VICTIMS = ["rollout-0", "scorer-0", "learner-0", "rollout-1", "driver", "learner-1", "ray_train"]


def worker(run, name):
    """The worker's process, if it is alive. Its log names each process that it has had."""
    with suppress(OSError, IndexError, psutil.NoSuchProcess):
        pid = re.findall(r"^process (\d+) on", (run / f"logs/{name}.log").read_text(), re.M)[-1]
        process = psutil.Process(int(pid))
        ours = process in psutil.Process().children(recursive=True)
        return process if ours and process.status() != psutil.STATUS_ZOMBIE else None


def finish(driver):
    if driver.wait():
        sys.exit(f"{driver.args} ended with status {driver.returncode}")


def driver_alone(config, out):
    """On a private Ray, with the same command given again at once."""
    for lag in (0, 1):
        settings = f"rollout.max_staleness={lag}", "train.steps=40"
        unbroken, run = out / f"unbroken-{lag}", out / f"killed-{lag}"
        finish(start(config, unbroken, *settings))
        driver = start(config, run, *settings)
        until(lambda run=run: step_reached(run) >= 15)
        driver.kill()
        finish(start(config, run, *settings))
        print(f"kill -9 of the driver at staleness {lag}: identical: {identical(run, unbroken)}")


def everything(config, out, kills, seed):
    """Most kills fall on a run that is stepping, and a quarter on one that is still recovering."""
    draw, rig, run = random.Random(seed), Rig(), out / "chaos"
    os.environ.update(rig.for_drivers)
    victims = [VICTIMS[number % len(VICTIMS)] for number in range(kills)] + ["node"]
    draw.shuffle(victims)
    try:
        for _ in range(3):
            rig.add_node(cpus=3)
        settings = [f"cluster.address={rig.address}", "learner.workers=2", "rollout.workers=2"]
        settings += [f"train.steps={8 * kills}", "train.checkpoint_every=3"]
        settings += ["rollout.max_staleness=1", "rewards.0.args.seconds=0.1"]
        finish(start(config, out / "unbroken", *settings))
        driver = start(config, run, *settings)
        for victim in victims:
            if draw.random() > 0.25:
                time.sleep(3)
                before = step_reached(run)
                until(lambda before=before: step_reached(run) > before, seconds=900)
            time.sleep(draw.uniform(0, 1))
            process = until(lambda v=victim: worker(run, v if v in VICTIMS[:4] else "learner-1"))
            print(f"step {step_reached(run)}: {victim}", file=sys.stderr, flush=True)
            if driver.poll() is not None:
                sys.exit(f"the run ended early, with status {driver.returncode}")
            if victim == "driver":
                driver.kill()
                driver = start(config, run, *settings)
            elif victim == "node":
                kill_tree(next(node for node in rig.nodes if node in process.parents()))
            else:
                until(lambda victim=victim: worker(run, victim)).kill()
        finish(driver)
        print(f"{dict(Counter(victims))}: identical: {identical(run, out / 'unbroken')}")
    finally:
        rig.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["driver", "everything"])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default="runs/chaos", help="a new folder")
    args = parser.parse_args()
    out = args.out.resolve()
    out.mkdir(parents=True)
    if args.trial == "driver":
        driver_alone(prepare(out), out)
    else:
        everything(prepare(out), out, args.kills, args.seed)


if __name__ == "__main__":
    main()
