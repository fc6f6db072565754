"""The command with a private Ray: what it connects to, and what it leaves running."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil
import pytest

TRAIN = [sys.executable, "-m", "ray_rlhf", "train", "tiny.yaml"]
UNSHARE = ["unshare", "--net", "--map-root-user"]


@dataclass
class Ending:
    status: int
    output: str
    left_running: list


def watch(command, interrupt_when=lambda family: False, env=None):
    """Run a command, noting every process that it starts. Ctrl-C reaches its whole group."""
    family, deadline, interrupted = set(), time.monotonic() + 400, False
    with open("terminal.txt", "w+") as terminal:  # noqa: PTH123
        driver = psutil.Popen(
            command,
            stdout=terminal,
            stderr=terminal,
            env=env,
            start_new_session=True,
            # A shell's background job ignores Ctrl-C, and so would its children.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        try:
            while driver.poll() is None:
                assert time.monotonic() < deadline
                with suppress(psutil.NoSuchProcess):
                    family.update(driver.children(recursive=True))
                if not interrupted and (interrupted := interrupt_when(family)):
                    os.killpg(driver.pid, signal.SIGINT)
                time.sleep(0.1)
            assert len(family) > 1
            terminal.seek(0)
            return Ending(driver.returncode, terminal.read(), list(filter(alive, family)))
        finally:
            for process in filter(alive, [driver, *family]):
                process.kill()


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def can_isolate():
    tools = all(map(shutil.which, ["unshare", "strace", "ip"]))
    return tools and subprocess.run([*UNSHARE, "true"]).returncode == 0


@pytest.mark.skipif(not can_isolate(), reason="needs strace, ip and network namespaces")
def test_a_run_guards_its_own_network_use(project, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    loopback_only = [*UNSHARE, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect", "-o", "trace.txt"]
    bare = {"HOME": str(home), "PATH": os.environ["PATH"]}
    ending = watch([*loopback_only, *trace, *TRAIN], env=bare)

    assert ending.status == 0, ending.output
    calls = [line for line in (project / "trace.txt").read_text().splitlines() if "AF_INET" in line]
    addresses = {re.search(r'"([^"]*)"', line)[1] for line in calls}
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not (home / "ray_bootstrap_config.yaml").exists() and not (home / "ray_results").exists()


def test_a_finished_run_is_quiet_and_leaves_no_process(project):
    ending = watch(TRAIN)
    assert (ending.status, ending.left_running) == (0, []), ending.output
    ours = r"grpo on|4 rows|3 steps|auto:|step \d|held out|The result|[┏┃┡│├└]"
    assert [line for line in ending.output.splitlines() if not re.match(ours, line)] == []


def test_a_rewards_fault_shows_its_traceback_and_leaves_no_process(project):
    ending = watch([*TRAIN, "rewards.0.path=mine.py:broken"])
    assert (ending.status, ending.left_running) == (1, []), ending.output
    assert re.findall(r'File "(.*)", line (\d+)', ending.output) == [(f"{project}/mine.py", "4")]
    assert "ZeroDivisionError" in ending.output


@pytest.mark.parametrize("moment", ["ray is starting", "training"])
def test_ctrl_c_leaves_no_process(project, moment):
    def reached(family):
        if moment == "training":
            return (project / "runs/tiny/metrics.jsonl").exists()
        return len(family) > 3

    ending = watch([*TRAIN, "train.steps=100000"], reached)
    assert (ending.status, ending.left_running) == (130, []), ending.output
    assert "Traceback" not in ending.output
