import subprocess
import sys

import pytest

from ray_rlhf.runs import locks
from tests import kit

HOLDER = """
import sys, pathlib
from ray_rlhf.runs import locks
folder = pathlib.Path("runs/tiny")
if sys.argv[1] == "driver":
    held = locks.locked(folder, "", print)
    held.__enter__()
else:
    locks.register_worker(folder)
print(flush=True)
input()
"""


@pytest.fixture
def holder(project):
    started = []

    def start(role):
        (project / "runs/tiny").mkdir(parents=True, exist_ok=True)
        command, pipe = [sys.executable, "-c", HOLDER, role], subprocess.PIPE
        started.append(subprocess.Popen(command, stdin=pipe, stdout=pipe))
        assert started[-1].stdout.readline()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_a_live_run_keeps_another_out_and_a_killed_one_does_not(holder, monkeypatch):
    driver = holder("driver")
    with monkeypatch.context() as patch:
        patch.setattr(locks, "DYING_SECONDS", 0)
        refusal = kit.command("train", "tiny.yaml", "cluster.inline=true", status=2).stderr
    assert f"a live run (process {driver.pid} on " in refusal
    driver.kill()
    kit.command("train", "tiny.yaml", "cluster.inline=true")


def test_a_restart_waits_for_the_dead_runs_workers(holder, project):
    driver, worker = holder("driver"), holder("worker")
    driver.kill()
    with locks.locked(project / "runs/tiny", "", say=lambda line: worker.kill()):
        assert worker.wait(5) == -9
