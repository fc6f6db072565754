import os
import subprocess
import sys

import pytest

from ray_rlhf.store import locks
from tests import kit

HOLDER = """
import pathlib, shutil, sys
from ray_rlhf.store import locks
folder = pathlib.Path("runs/tiny")
if sys.argv[1] == "driver":
    held = locks.locked(folder, "", print)
    held.__enter__()
else:
    locks.register_worker(folder)
shutil.copytree(folder, sys.argv[1])  # as a callback or a reward may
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


def test_a_forked_child_does_not_keep_the_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "DYING_SECONDS", 5)
    reader, writer = os.pipe()
    with locks.locked(tmp_path, "", print) as token:
        if not (child := os.fork()):
            os.read(reader, 1)
            os._exit(0)
    try:
        with locks.locked(tmp_path, "", print) as again:
            assert again == token
    finally:
        os.write(writer, b"x")
        os.waitpid(child, 0)
