import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from ray_rlhf.cluster.heartbeats import Beat, _position
from ray_rlhf.cluster.watchdog import Watchdog, _uses_no_cpu
from ray_rlhf.cluster.worker_env import _log_stream
from ray_rlhf.core.errors import WorkerLost
from ray_rlhf.rollout.vllm import client
from tests import kit
from tests.cluster.rig import until
from tests.rollout.stand_in import serving


def watching(*overrides):
    (watchdog := Watchdog()).watch(kit.settings("none", *overrides))
    return watchdog


def wait(watchdog, seconds, moving=False):
    """So many simulated seconds, with a beat in each."""
    for second in range(seconds):
        watchdog.tick(watchdog.ticked_at + 1)
        watchdog.hear({"learner-0": Beat("node", 1, second, second * moving)})


def test_a_standstill_ends_at_a_deadline_that_grows_with_the_earlier_ones():
    watchdog = watching("rewards=[{type: math, timeout: 100}]")
    wait(watchdog, 5000, moving=True)
    wait(watchdog, 690)
    with pytest.raises(WorkerLost, match=r"no worker made any progress for 70\d s"):
        wait(watchdog, 20)
    wait(watchdog, 7000)
    with pytest.raises(WorkerLost):
        wait(watchdog, 100)


def test_neither_the_drivers_own_pause_nor_any_wait_without_a_limit_is_a_standstill():
    watchdog, unlimited = watching(), watching("cluster.stall_seconds=null")
    watchdog.tick(watchdog.ticked_at + 86400)
    wait(unlimited, 5000)
    assert watchdog.clock < 10 and unlimited.clock > 4999


def test_a_threads_position_changes_when_it_goes_on():
    gates = [threading.Event() for _ in range(4)]

    def work():
        gates[0].set(), gates[1].wait()
        gates[2].set(), gates[3].wait()

    (thread := threading.Thread(target=work, daemon=True)).start()
    gates[0].wait()
    until(lambda: _position(thread.ident) == _position(thread.ident))
    first = _position(thread.ident)
    gates[1].set(), gates[2].wait()
    assert _position(thread.ident) != first
    gates[3].set()


def test_a_busy_process_is_not_frozen_and_a_stopped_one_is():
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as busy:
        try:
            until(lambda: not _uses_no_cpu(busy.pid, 0.2))
            psutil.Process(busy.pid).suspend()
            until(lambda: _uses_no_cpu(busy.pid, 0.2))
        finally:
            busy.kill()
    assert not _uses_no_cpu(busy.pid, 0)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_workers_log_survives_a_full_disk():
    with Path("/dev/full").open("wb") as full, _log_stream(full.fileno()) as log:
        assert log.write("a line\n") == 7


def test_a_call_that_a_healthy_vllm_never_answers_is_given_up(gpt2, monkeypatch):
    monkeypatch.setattr(client, "_CHECK_SECONDS", 0.01)
    with serving(gpt2) as server:
        over = threading.Event()
        server.answer = lambda path, _: (200, {} if path == "/health" else over.wait())
        with pytest.raises(client.ServerDown, match="left a request unanswered"):
            client.Client(server.url).complete(0.1, prompt=[5])
        over.set()
