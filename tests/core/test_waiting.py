"""What a long wait shows. The tests move the clock themselves, and never depend on the real one."""

import io
import os
import pty
import sys
import threading
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress

import pytest
from rich.console import Console
from rich.live import Live

from ray_rlhf.core import waiting as module
from ray_rlhf.core.waiting import waiting
from ray_rlhf.reporting.terminal import Terminal


@pytest.fixture
def advance(monkeypatch):
    """A function that lets seconds pass."""
    now = 1000.0

    def advance(seconds):
        nonlocal now
        now += seconds
        module._display.show(now)

    monkeypatch.delenv(module.SWITCH)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(module, "monotonic", lambda: now)
    monkeypatch.setattr(module, "_TICK", 3600)
    monkeypatch.setattr(module, "_display", module._Display())
    return advance


@contextmanager
def on_a_terminal():
    """Yields a list, which afterwards holds all that the terminal received."""
    reading, writing = pty.openpty()
    received = []
    with os.fdopen(writing, "w") as stream, redirect_stdout(stream), redirect_stderr(stream):
        yield received
        assert sys.stdout is sys.stderr is stream
    data = b""
    with suppress(OSError):  # at its end
        while chunk := os.read(reading, 4096):
            data += chunk
    os.close(reading)
    received.append(data.decode().replace("\r\n", "\n"))


def left_on_screen(text):
    return [line.rpartition("\r\x1b[K")[2] for line in text.split("\n")]


def test_a_log_gets_a_line_for_each_long_wait_and_then_reminders(advance, capsys):
    with waiting("Evaluating"):
        with waiting("Something quick"):
            advance(0.2)
        advance(0.4)
        with waiting("Sampling", total=2000) as wait:
            for _ in wait.counting(range(9)):
                advance(1)
        advance(170)
    advance(100)
    printed = capsys.readouterr()
    assert not printed.out
    assert printed.err.splitlines() == [
        "Evaluating",
        "Sampling (0 of 2,000, 1 s)",
        "Sampling (5 of 2,000, 6 s)",
        "Evaluating (2 min 59 s)",
    ]


def test_a_log_gets_no_reminder_while_other_lines_come(advance, capsys):
    with waiting("Training"), waiting("Importing", at_once=True):
        assert capsys.readouterr().err == "Training\nImporting\n"
        for step in range(20):
            Terminal().say(f"step {step}")
            advance(3)
    assert not capsys.readouterr().err


def test_a_spinner_gives_way_to_other_output_and_leaves_nothing(advance):
    with on_a_terminal() as received, pytest.raises(ValueError), waiting("Loading"):
        advance(2)
        print("a line")
        advance(1)
        print("a prompt: ", end="", flush=True)
        advance(1)
        print("an answer", file=sys.stderr)
        advance(1)
        raise ValueError
    assert [f"Loading ({n} s)" in received[0] for n in (2, 3, 4, 5)] == [True, True, False, True]
    assert left_on_screen(received[0]) == ["a line", "a prompt: an answer", ""]


def test_nothing_is_drawn_over_a_progress_bar(advance):
    with on_a_terminal() as received:
        with waiting("Outside"), Live("bar", console=Console(), auto_refresh=False):
            advance(9)
        with Live("bar", console=Console(), auto_refresh=False), waiting("Inside"):
            advance(9)
    assert "bar" in received[0] and "side" not in received[0]


def test_waits_of_several_threads_may_end_in_any_order(advance, capsys):
    began, may_end = threading.Event(), threading.Event()

    def work():
        with waiting("Second", at_once=True):
            began.set()
            may_end.wait()

    thread = threading.Thread(target=work)
    with waiting("First"):
        thread.start()
        began.wait()
    advance(7)
    may_end.set()
    thread.join()
    advance(60)
    assert capsys.readouterr().err.splitlines() == ["First", "Second", "Second (7 s)"]


def test_a_wait_is_shown_while_its_own_thread_is_blocked(monkeypatch):
    written = threading.Event()

    class Notebook(io.StringIO):
        def isatty(self):
            return True

        def flush(self):
            written.set()

    monkeypatch.delenv(module.SWITCH)
    with redirect_stderr(Notebook()) as stream, waiting("Loading"):
        assert written.wait(60) and sys.stderr is stream
    assert stream.getvalue().startswith("Loading") and "\r" not in stream.getvalue()


def test_a_closed_stream_or_the_switch_shows_nothing(advance, capsys, monkeypatch):
    with redirect_stderr(io.StringIO()) as stream:
        stream.close()
        with waiting("Loading", at_once=True):
            advance(9)
    monkeypatch.setenv(module.SWITCH, "0")
    with waiting("Loading", at_once=True):
        advance(9)
    assert not capsys.readouterr().err
