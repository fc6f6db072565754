"""Train on three Ray nodes that share only a bridge, cut one off, and compare with an unbroken run.

Each node has its own network and mount namespaces. The bridge has no route outwards.
"""

import argparse
import os
import secrets
import subprocess
import sys
from pathlib import Path

from chaos import finish, in_namespaces, shell
from tiny_runs import identical, prepare, step_reached

from ray_rlhf.cluster.session import QUIET
from tests.cluster.rig import GUARD, NODE, RAY, ROOT, until

HEAD = "10.77.0.1:6379"
SCRATCH = "/mnt"  # each node mounts its own, for its home and for Ray's files
ENVIRONMENT = GUARD | QUIET | {"HOME": SCRATCH, "TMPDIR": SCRATCH, "PYTHONPATH": str(ROOT)}
ENVIRONMENT |= {"PYTHONUNBUFFERED": "1", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
ENVIRONMENT["CUDA_VISIBLE_DEVICES"] = "90"  # a GPU that no machine has


class Node:
    """Node 1 is the head, and the only one that sees `out`: the model, the data and the runs."""

    def __init__(self, number, out):
        self.link, address = f"node{number}", f"10.77.0.{number}"
        holder = ["unshare", "--net", "--mount", "sh", "-c", "echo && exec sleep infinity"]
        self.holder = subprocess.Popen(holder, stdout=subprocess.PIPE)
        self.holder.stdout.readline()
        self.inside = ["nsenter", f"--target={self.holder.pid}", "--net", "--mount"]
        shell(f"ip link add name {self.link} type veth peer name eth0 netns {self.holder.pid}")
        shell(f"ip link set {self.link} master bridge0 up")
        self.shell(f"ip address add {address}/24 dev eth0")
        for interface in ("lo", "eth0"):
            self.shell(f"ip link set {interface} up")
        for folder in (SCRATCH, "/dev/shm", *[out] * (number > 1)):
            self.shell(f"mount -t tmpfs none {folder}")
        # Without this file, the head asks cloud metadata services where it is.
        self.shell(f"sh -c 'echo provider: {{type: local}} > {SCRATCH}/ray_bootstrap_config.yaml'")
        # Each has 3 CPUs and a logical GPU. Ray's loopback guard stays on, or it would look for a
        # public address to learn its own.
        if number == 1:
            head = f"--head --node-ip-address={address} --include-dashboard=false"
            sizes = f"--num-cpus=3 --num-gpus=1 --object-store-memory={2**28}"
            self.shell(f"{RAY} start {head} {sizes} --disable-usage-stats")
        else:
            node = [*self.inside, sys.executable, "-c", NODE, HEAD, address, "3", "1", SCRATCH]
            self.ray = subprocess.Popen(node, stdout=subprocess.PIPE, text=True)
            if "runtime started\n" not in self.ray.stdout:
                sys.exit(f"{self.link} did not start")

    def outward_attempts(self):
        """How often a process here found no route, by the kernel's count."""
        lines = Path(f"/proc/{self.holder.pid}/net/snmp").read_text().splitlines()
        return int(dict(zip(*map(str.split, lines[:2]), strict=True))["OutNoRoutes"])

    def shell(self, line):
        shell(f"{' '.join(self.inside)} {line}")

    def train(self, config, run, *overrides):
        command = [sys.executable, "-m", "ray_rlhf", "train", config, f"output_dir={run}"]
        with Path(f"{run}.txt").open("w") as log:
            return subprocess.Popen([*self.inside, *command, *overrides], stdout=log, stderr=log)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="runs/partition", help="a new folder")
    out = parser.parse_args().out.resolve()
    in_namespaces("--net")
    out.mkdir(parents=True)
    config = prepare(out)
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    os.environ.update(ENVIRONMENT)
    shell("ip link add name bridge0 up type bridge")
    head, second, _ = nodes = [Node(number, out) for number in (1, 2, 3)]

    settings = [f"cluster.address={HEAD}", "learner.workers=2", "train.steps=12"]
    settings += ["train.checkpoint_every=3", "rewards.0.args.seconds=0.2"]
    print("Each worker's node:", flush=True)
    head.shell(f"{sys.executable} -m ray_rlhf plan {config} {' '.join(settings)} >&2")
    finish(head.train(config, out / "unbroken", *settings))
    driver = head.train(config, out / "cut", *settings)
    until(lambda: step_reached(out / "cut") >= 4 or driver.poll() is not None, seconds=900)
    print(f"Cutting {second.link} off at step {step_reached(out / 'cut')}", flush=True)
    shell(f"ip link set {second.link} nomaster")  # its packets are dropped in silence
    finish(driver)
    said = (out / "cut.txt").read_text().splitlines()
    print(*(line for line in said if line.startswith(("Going back", "With "))), sep="\n")
    print(f"attempts to leave the bridge: {sum(node.outward_attempts() for node in nodes)}")
    print(f"identical: {identical(out / 'cut', out / 'unbroken')}")


if __name__ == "__main__":
    main()
