"""A Ray cluster on loopback, whose head and nodes are each a process that can be killed."""

import json
import os
import secrets
import shutil
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

import psutil

from ray_rlhf.cluster.session import QUIET

ROOT = Path(__file__).parents[2]
RAY = str(Path(sys.executable).with_name("ray"))
GUARD = {
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
}
# As `ray.cluster_utils` starts one. `ray start` adds no node to a Ray that is bound to loopback.
NODE = """
import os, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
address, own, cpus, gpus, folder = sys.argv[1:]
os.environ["CUDA_VISIBLE_DEVICES"] = "90,91,92,93"  # GPUs that no machine has
sizes = dict(num_cpus=int(cpus), num_gpus=int(gpus), object_store_memory=2**28)
ports = dict(min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0)
where = dict(gcs_address=address, node_ip_address=own, temp_dir=folder)
node = Node(RayParams(**where, **sizes, **ports))
print("runtime started")
signal.pause()
"""
QUICK = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for one in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                one.kill()
    process.wait()


class Rig:
    def __init__(self):
        self.home = Path(mkdtemp(prefix="rig"))  # short, since Ray's sockets lie below it
        # Without this file, the head asks cloud metadata services where it is.
        (self.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.for_drivers = GUARD | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.environment = (
            os.environ
            | QUIET
            | self.for_drivers
            | {"HOME": str(self.home), "PYTHONPATH": str(ROOT)}
        )
        port, dashboard = free_port(), free_port()
        self.address, self.jobs = f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard}"
        self.nodes = []
        self.head = self._start(
            RAY,
            "start",
            "--block",
            "--head",
            "--node-ip-address=127.0.0.1",
            "--disable-usage-stats",
            f"--object-store-memory={2**28}",
            f"--dashboard-agent-listen-port={free_port()}",
            "--min-worker-port=0",
            "--max-worker-port=0",
            "--num-cpus=0",
            f"--port={port}",
            f"--dashboard-port={dashboard}",
            f"--ray-client-server-port={free_port()}",
            f"--temp-dir={self.home}",
            f"--system-config={json.dumps(QUICK)}",
        )

    def add_node(self, cpus, gpus=0, prefix=()):
        folder = mkdtemp(prefix="", dir=self.home)
        arguments = self.address, "127.0.0.1", str(cpus), str(gpus), folder
        self.nodes.append(self._start(*prefix, sys.executable, "-c", NODE, *arguments))

    def lose_nodes(self):
        while self.nodes:
            kill_tree(self.nodes.pop())

    def close(self):
        self.lose_nodes()
        kill_tree(self.head)
        shutil.rmtree(self.home, ignore_errors=True)

    def _start(self, *command):
        log = self.home / f"start-{time.monotonic_ns()}.log"
        with log.open("w") as file:
            variables = self.environment | {"PYTHONUNBUFFERED": "1"}
            process = psutil.Popen(command, env=variables, cwd=self.home, stdout=file, stderr=file)
        until(lambda: "runtime started" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process
