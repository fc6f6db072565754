"""A second Ctrl-C, while the main thread is in a call into C."""

import signal
import subprocess
import sys
import threading
import time

from ray_rlhf.driver.interrupts import Interrupts

STUCK = """
import hashlib, signal, subprocess
from ray_rlhf.driver import interrupts
signal.signal(signal.SIGINT, signal.default_int_handler)
interrupts._QUIT_SECONDS, interrupts.Interrupts.owns_process = 0, True
(handler := interrupts.Interrupts()).can_save = True
with handler.handling():
    print(subprocess.Popen(["sleep", "600"]).pid, flush=True)
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
"""


def test_two_that_python_would_merge_both_count(request):
    def press_twice():
        for _ in range(2):
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        for _ in range(500):
            time.sleep(0.01 * (not interrupts.quitting))

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    (interrupts := Interrupts()).can_save, quit_at_once = True, False
    done = threading.Event()
    try:
        with interrupts.handling():
            # The signals go to that thread, so nothing wakes this one, as in `ray.get`.
            threading.Timer(0.1, lambda: (press_twice(), done.set())).start()
            done.wait()
            interrupts.next_command()
    except KeyboardInterrupt:
        quit_at_once = True
    assert quit_at_once


def test_the_command_ends_with_its_children_even_if_a_call_never_returns():
    with subprocess.Popen([sys.executable, "-c", STUCK], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            for _ in range(2):
                time.sleep(0.2)
                process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
        assert process.stdout.read() == b""  # the child held this pipe open
