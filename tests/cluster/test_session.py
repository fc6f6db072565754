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
from pathlib import Path

import psutil
import pytest

import ray_rlhf
from ray_rlhf.cluster.session import deferring_interrupts
from tests import kit

TRAIN = [sys.executable, "-m", "ray_rlhf", "train", "tiny.yaml"]
UNSHARE = ["unshare", "--net", "--map-root-user"]
# In a network namespace with only loopback, an attempt to leave it finds no route, and is counted.
COUNTING = 'ip link set lo up && "$@"; status=$?; cat /proc/net/snmp* > counters.txt; exit $status'
ISOLATED = [*UNSHARE, "sh", "-c", COUNTING, "sh"]


@dataclass
class Ending:
    status: int
    output: str
    left_running: list


def watch(command, interrupt_when=lambda children: False, env=None):
    """Run a command, noting every process that it starts."""
    children, deadline, interrupted = set(), time.monotonic() + 400, False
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
                assert time.monotonic() < deadline, hang_report(driver)
                with suppress(psutil.NoSuchProcess):
                    children.update(driver.children(recursive=True))
                if not interrupted and (interrupted := interrupt_when(children)):
                    os.killpg(driver.pid, signal.SIGINT)
                time.sleep(0.3)
            assert len(children) > 1
            terminal.seek(0)
            return Ending(driver.returncode, terminal.read(), list(filter(alive, children)))
        finally:
            for process in filter(alive, [driver, *children]):
                process.kill()


def hang_report(driver):
    running = [" ".join(one.cmdline())[:80] for one in filter(alive, driver.children(True))]
    return "\n".join([Path("terminal.txt").read_text(), "Still running:", *running])


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def can_isolate():
    tools = all(map(shutil.which, ["unshare", "ip"]))
    return tools and subprocess.run([*UNSHARE, "true"]).returncode == 0


def outward_attempts():
    """How often the last ISOLATED command tried to reach a host, by the kernel's count."""
    text = Path("counters.txt").read_text()
    names, values = (line.split() for line in re.findall(r"^Ip: (.*)", text, re.M))
    ipv6 = re.findall(r"^Ip6OutNoRoutes\s+(\d+)", text, re.M)
    return int(values[names.index("OutNoRoutes")]) + sum(map(int, ipv6))


@pytest.mark.parametrize("kind", ["SOCK_STREAM", "SOCK_DGRAM"])
def test_an_outward_connection_would_be_counted(project, kind):
    if not can_isolate():
        pytest.skip("needs ip and network namespaces")
    connect = f"from socket import *; socket(AF_INET, {kind}).connect_ex(('192.0.2.1', 9))"
    subprocess.run([*ISOLATED, sys.executable, "-c", connect], check=True)
    assert outward_attempts() == 1


def test_a_finished_run_is_quiet_keeps_to_loopback_and_leaves_no_process(project, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    bare = {"HOME": str(home), "PATH": os.environ["PATH"], "OMP_WAIT_POLICY": "PASSIVE"}
    bare |= {"RAY_worker_niceness": "0", "RAY_RLHF_PROGRESS": "0"}
    ending = watch([*ISOLATED, *TRAIN], env=bare) if can_isolate() else watch(TRAIN)

    assert (ending.status, ending.left_running) == (0, []), ending.output
    ours = r"grpo on|4 rows|3 steps|auto:|step \d|held out|The (r|best)|warning|[┏┃┡│├└]"
    assert [line for line in ending.output.splitlines() if not re.match(ours, line)] == []
    if not can_isolate():
        pytest.skip("the network's part needs ip and network namespaces")
    assert outward_attempts() == 0
    assert not (home / "ray_bootstrap_config.yaml").exists() and not (home / "ray_results").exists()


@pytest.mark.long
def test_a_rewards_fault_shows_its_traceback_and_leaves_no_process(project):
    ending = watch([*TRAIN, "rewards.0.path=mine.py:broken", "rollout.workers=0"])
    assert (ending.status, ending.left_running) == (1, []), ending.output
    assert re.findall(r'File "(.*)", line (\d+)', ending.output) == [(f"{project}/mine.py", "6")]
    assert "ZeroDivisionError" in ending.output


def test_ctrl_c_as_ray_starts_leaves_no_process(project):
    ending = watch(TRAIN, lambda children: len(children) > 3)
    assert (ending.status, ending.left_running) == (130, []), ending.output
    assert "Traceback" not in ending.output


@pytest.mark.parametrize("presses", [1, 2])
def test_only_a_first_interrupt_is_deferred(presses):
    before, finished = signal.signal(signal.SIGINT, signal.default_int_handler), False
    with pytest.raises(KeyboardInterrupt), deferring_interrupts():
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        finished = True
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert finished == (presses == 1)


@pytest.mark.long
def test_ctrl_c_saves_a_resumed_run(project):
    """benchmarks/chaos.py kills the driver outright."""
    settings = ["rollout.workers=0", "rollout.max_staleness=1", "train.checkpoint_every=3"]
    command, run = [*TRAIN, *settings, "train.steps=100000"], project / "runs/tiny"

    ray_rlhf.train("tiny.yaml", [*settings, "cluster.inline=true"])
    ending = watch(command, lambda _: (run / "metrics.jsonl").read_text().count("\n") > 5)
    assert (ending.status, ending.left_running) == (130, []), ending.output
    assert "checkpoint of step 3" in ending.output

    saved = int(re.search(r"Step (\d+) is saved", ending.output)[1])
    assert saved == kit.json_lines(run / "metrics.jsonl")[-1]["step"]
    inline = [*settings, f"train.steps={saved + 1}", "cluster.inline=true"]
    unbroken = ray_rlhf.train("tiny.yaml", [*inline, "output_dir=unbroken"])
    kit.assert_same_run(ray_rlhf.train("tiny.yaml", inline), unbroken, within=1e-5)
