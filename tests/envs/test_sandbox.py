"""The sandbox that model-written code runs in."""

import random
import socket

import psutil
import pytest

from ray_rlhf import InputError, SandboxSettings
from ray_rlhf.envs.sandbox.runner import Sandbox
from tests.rewards.code_kit import needs_bubblewrap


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


@needs_bubblewrap
@pytest.mark.parametrize(("rest", "seconds"), [("", 60), ("time.sleep(99)", 2)])
def test_a_programs_children_do_not_outlive_it(rest, seconds):
    child = ["sleep", f"99.{random.SystemRandom().randrange(10**9)}"]
    source = f"import subprocess, time\nsubprocess.Popen({child}, start_new_session=True)\n{rest}"
    assert run(source, seconds=seconds).ending == ("timeout" if rest else "finished")
    left = [one for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"] == child]
    assert not psutil.wait_procs(left, timeout=30)[1]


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
