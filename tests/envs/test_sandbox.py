"""The sandbox that model-written code runs in."""

import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from ray_rlhf import InputError, SandboxSettings
from ray_rlhf.envs.sandbox import bubblewrap
from ray_rlhf.envs.sandbox.runner import Sandbox
from tests.rewards.code_kit import needs_bubblewrap

BOTH_MODES = pytest.mark.parametrize("enabled", [pytest.param(True, marks=needs_bubblewrap), False])
FORKS = """import os, time
{}
for _ in range(3):
    if not os.fork():
        {}
        os._exit(0)
"""


def run(source, **limits):
    return Sandbox(SandboxSettings(**{"seconds": 60} | limits)).run(source)


@needs_bubblewrap
def test_a_program_sees_no_file_variable_or_server_of_the_tests(tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("x")
    monkeypatch.setenv("SECRET", "x")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = [
            f"open({str(secret)!r})",
            f"open({__file__!r})",
            f"import socket; socket.create_connection({server.getsockname()!r})",
        ]
        for source in attempts:
            assert run(source).ending == "failed"
            assert run(source, enabled=False).ending == "finished"
    assert "SECRET" not in run("import os; print(os.environ)").stdout
    assert "Read-only" in run("import os; open(os.__file__ + 'x', 'w')").stderr
    assert run("import yaml; open('a', 'w').write('é'); print(open('a').read())").stdout == "é\n"


@needs_bubblewrap
@pytest.mark.parametrize(
    ("source", "limits", "ending", "said"),
    [
        ("while True: pass", {"seconds": 0.3}, "timeout", ""),
        ("import os, time; os.closerange(1, 3); time.sleep(99)", {"seconds": 0.3}, "timeout", ""),
        ("while True: print('x' * 999)", {}, "too much output", ""),
        ("bytearray(2**30)", {"memory_gb": 0.5}, "failed", "MemoryError"),
        ("open('a', 'wb').write(bytes(2**27))", {}, "failed", "No space left"),
        (
            "import os, time\nfor _ in range(20): os.fork() or time.sleep(99)",
            {},
            "failed",
            "IOError",
        ),
    ],
)
def test_a_program_ends_at_its_limits(source, limits, ending, said):
    outcome = run(source, **limits)
    assert outcome.ending == ending and said in outcome.stderr and len(outcome.stdout) <= 10**6


@BOTH_MODES
def test_memory_is_that_of_all_processes_with_shared_pages_counted_once(enabled):
    fills, limits = "held = b'x' * 2**26", {"memory_gb": 0.15, "enabled": enabled}
    apart = FORKS.format("", f"os.setsid(); {fills}; time.sleep(99)") + "os.wait()"
    assert run(apart, **limits).ending == "too much memory"
    shared = FORKS.format(fills, "time.sleep(0.2)") + "os.wait()"
    assert run(shared, **limits).ending == "finished"


@BOTH_MODES
def test_memory_includes_files(enabled):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        source = f"""import os, time
os.makedirs({folder!r}, exist_ok=True)
for number in range(60):
    open(f"{folder}/{{number}}", "wb").write(bytes(2**20))
time.sleep(99)"""
        assert run(source, memory_gb=0.05, enabled=enabled).ending == "too much memory"
    hidden = "import os; os.memfd_create('a')"
    assert "not implemented" in run(hidden, enabled=enabled).stderr


def test_processes_are_limited_without_the_sandbox_too():
    source = FORKS.format("", "time.sleep(99)") + "os.wait()"
    assert run(source, processes=3, enabled=False).ending == "too many processes"


def sleeper():
    """A command that no other process has, and a program that starts it in a new session."""
    child = ["sleep", f"99.{random.SystemRandom().randrange(10**9)}"]
    return child, f"import subprocess, time\nsubprocess.Popen({child}, start_new_session=True)\n"


def running(command):
    return [one for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"] == command]


@BOTH_MODES
@pytest.mark.parametrize(("rest", "seconds"), [("", 60), ("time.sleep(99)", 0.5)])
def test_a_programs_children_do_not_outlive_it(rest, seconds, enabled):
    child, source = sleeper()
    outcome = run(source + rest, seconds=seconds, enabled=enabled)
    assert outcome.ending == ("timeout" if rest else "finished") and not running(child)


@BOTH_MODES
def test_a_program_ends_when_we_are_killed(enabled):
    child, source = sleeper()
    ours = f"""from ray_rlhf.config.sandbox import SandboxSettings
from ray_rlhf.envs.sandbox.runner import Sandbox
Sandbox(SandboxSettings(seconds=99, enabled={enabled})).run({source + "time.sleep(99)"!r})"""
    with subprocess.Popen([sys.executable, "-c", ours], cwd=Path(__file__).parents[2]) as process:
        while not running(child) and process.poll() is None:
            time.sleep(0.05)
        below = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert len(below) >= 3
    deadline = time.monotonic() + 30
    while any(map(is_alive, below)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_alive, below))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@needs_bubblewrap
def test_where_apparmor_forbids_namespaces_the_advice_is_its_profile(tmp_path, monkeypatch):
    (switch := tmp_path / "switch").write_text("1\n")
    sandbox = Sandbox(SandboxSettings(seconds=60))
    sandbox.wrapper = ["sh", "-c", "echo 'bwrap: setting up uid map: Permission denied' >&2"]
    monkeypatch.setattr(bubblewrap, "_APPARMOR", switch)
    monkeypatch.setattr(bubblewrap, "is_root", lambda: False)
    with pytest.raises(InputError, match=r"apparmor_parser -r .*bwrap-userns-restrict") as error:
        sandbox.run("pass")
    assert "sandbox.enabled" not in str(error.value)


@needs_bubblewrap
def test_standard_input_holds_only_the_programs_input():
    source = "import os; print(os.fstat(0).st_size, os.pread(0, 999, 0))"
    assert Sandbox(SandboxSettings(seconds=60)).run(source, "abc").stdout == "3 b'abc'\n"


@needs_bubblewrap
def test_a_sandbox_that_stops_working_raises(tmp_path):
    sandbox = Sandbox(SandboxSettings(seconds=60))
    sandbox.wrapper += ["--chdir", str(tmp_path / "absent")]
    with pytest.raises(InputError, match=r"the sandbox cannot run Python here .*absent"):
        sandbox.run("pass")
