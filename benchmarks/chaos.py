"""Break a run in many ways at random times, and compare its end with an unbroken run's."""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
from tiny_runs import identical, prepare, start, step_reached

from tests.cluster.rig import Rig, free_port, kill_tree, until

KILLED = ["rollout-0", "scorer-0", "learner-0", "rollout-1", "driver", "learner-1", "ray_train"]
STOPPED = ["rollout-0", "scorer-0", "learner-1", "ray_train"]
OUTAGE_SECONDS, FULL_SECONDS = 120, 30
_INSIDE = "RAY_RLHF_IN_NAMESPACES"


class Vowels(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        rewards = [sum(map(text.count, "aeiou")) for text in asked["responses"]]
        time.sleep(self.server.owner.delay)
        with suppress(OSError):  # the scorer has been killed
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"rewards": rewards}).encode())

    def log_message(self, *_):
        pass


class RewardServer:
    """Its `delay` keeps the run from finishing before every fault has happened."""

    def __init__(self):
        self.port, self.delay = free_port(), 0
        self._start()

    def go_down(self, seconds):
        self.server.shutdown()
        self.server.server_close()
        time.sleep(seconds)
        self._start()

    def _start(self):
        self.server = ThreadingHTTPServer(("127.0.0.1", self.port), Vowels)
        self.server.owner = self
        threading.Thread(target=self.server.serve_forever, daemon=True).start()


def in_namespaces(*more):
    """Start this program again with its own mounts and processes, which all end when it does."""
    if not os.environ.get(_INSIDE):
        unshare = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc", *more]
        # The shell is process 1, which adopts and reaps the orphans.
        command = [*unshare, "sh", "-c", '"$@"; exit $?', "sh", sys.executable, *sys.argv]
        os.execvpe(unshare[0], command, os.environ | {_INSIDE: "1"})


def shell(line):
    subprocess.run(line, shell=True, check=True, stdout=subprocess.DEVNULL)


def fill_disk(folder, seconds):
    filler = folder / "filler"
    with suppress(OSError), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(2**16))
    time.sleep(seconds)
    filler.unlink()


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
    """Most faults fall on a run that is stepping, and a quarter on one that is still recovering."""
    draw, rig, run, server = random.Random(seed), Rig(), out / "chaos", RewardServer()
    os.environ.update(rig.for_drivers)
    faults = [("kill", KILLED[number % len(KILLED)]) for number in range(kills)]
    faults += [("stop", victim) for victim in STOPPED]
    faults += [("kill", "node"), ("outage", "reward"), ("full", "disk")]
    draw.shuffle(faults)
    try:
        run.mkdir()
        shell(f"mount -t tmpfs -o size=64m none {run}")
        for _ in range(3):
            rig.add_node(cpus=3)
        settings = [f"cluster.address={rig.address}", "learner.workers=2", "rollout.workers=2"]
        settings += [f"train.steps={6 * len(faults)}", "train.checkpoint_every=3"]
        settings += ["rollout.max_staleness=1", "cluster.stall_seconds=10"]
        settings += [f"rewards=[{{type: http, url: 'http://127.0.0.1:{server.port}'}}]"]
        finish(start(config, out / "unbroken", *settings))
        driver, server.delay = start(config, run, *settings), 0.5
        for kind, victim in faults:
            if draw.random() > 0.25 or kind in ("outage", "full"):
                time.sleep(3)
                before = step_reached(run)
                until(lambda before=before: step_reached(run) > before, seconds=900)
            time.sleep(draw.uniform(0, 1))
            process = until(lambda v=victim: worker(run, v if v in KILLED[:4] else "learner-1"))
            print(f"step {step_reached(run)}: {kind} {victim}", file=sys.stderr, flush=True)
            if driver.poll() is not None:
                sys.exit(f"the run ended early, with status {driver.returncode}")
            if kind == "outage":
                server.go_down(OUTAGE_SECONDS)
            elif kind == "full":
                fill_disk(run, FULL_SECONDS)
            elif victim == "driver":
                driver.kill()
                driver = start(config, run, *settings)
            elif victim == "node":
                kill_tree(next(node for node in rig.nodes if node in process.parents()))
            else:
                process = until(lambda victim=victim: worker(run, victim))
                process.suspend() if kind == "stop" else process.kill()
                until(lambda victim=victim, process=process: worker(run, victim) != process, 900)
        server.delay = 0
        finish(driver)
        counts = dict(Counter(map(" ".join, faults)))
        print(f"{counts}: identical: {identical(run, out / 'unbroken')}")
    finally:
        rig.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["driver", "everything"])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default="runs/chaos", help="a new folder")
    args = parser.parse_args()
    if args.trial == "everything":
        in_namespaces()  # for a small disk of its own
    out = args.out.resolve()
    out.mkdir(parents=True)
    if args.trial == "driver":
        driver_alone(prepare(out), out)
    else:
        everything(prepare(out), out, args.kills, args.seed)


if __name__ == "__main__":
    main()
