"""The `code` reward, and the sandbox that it runs in."""

import random
import shutil
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

import ray_rlhf
from ray_rlhf import SandboxSettings
from ray_rlhf.envs.sandbox.runner import Sandbox
from ray_rlhf.rewards.code_tests import read_cases
from ray_rlhf.rewards.scorer import Scorer
from tests import kit

PLAIN = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
needs_bubblewrap = pytest.mark.skipif(
    not shutil.which("bwrap") or subprocess.run(PLAIN).returncode != 0,
    reason="needs bubblewrap and namespaces",
)
RIGHT, HALF = "def double(x):\n    return 2 * x\n", "def double(x):\n    return x * x\n"
ASSERTS = ["assert double(2) == 4", "assert double(3) == 6"]
UNITTEST = """import unittest
class T(unittest.TestCase):
    def test_a(self): self.assertEqual(double(2), 4)
    def test_b(self): self.assertEqual(double(3), 6)
if __name__ == "__main__":
    unittest.main()
"""


def run(source, **limits):
    return Sandbox(SandboxSettings(**{"seconds": 60} | limits)).run(source)


def scores(*responses, prompt="", **columns):
    config = kit.settings(rewards=[{"type": "code"}], sandbox={"seconds": 60})
    samples = [kit.sample(prompt=prompt, text=text, **columns) for text in responses]
    return Scorer(config).score(samples, 1, False).total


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


def test_without_bubblewrap_the_run_refuses_unless_told_by_name(project, monkeypatch):
    monkeypatch.setenv("PATH", str(project))
    kit.write_lines(Path("tasks.jsonl"), [{"prompt": "the", "tests": ASSERTS}])
    given = ["cluster.inline=true", "data={train: tasks.jsonl}", "rewards=[{type: code}]"]
    with pytest.raises(ray_rlhf.InputError, match=r"bubblewrap.*sandbox.enabled=false"):
        ray_rlhf.train("tiny.yaml", given)
    result = ray_rlhf.train("tiny.yaml", [*given, "sandbox.enabled=false", "train.steps=1"])
    assert kit.json_lines(result / "metrics.jsonl")[0]["reward/code/solved"] == 0


@needs_bubblewrap
@pytest.mark.parametrize(
    "tests",
    [
        ASSERTS,
        repr(ASSERTS).replace(", ", "\n "),
        "seen = [3, 2]\nassert double(seen.pop()) == 4\nassert double(seen.pop()) == 6",
        "def test_a():\n    assert double(2) == 4\ndef test_b():\n    assert double(3) == 6",
        UNITTEST,
    ],
)
def test_the_score_is_the_share_of_tests_passed(tests):
    assert scores(RIGHT, HALF, "No idea.", tests=tests) == [1, 0.5, 0]


@needs_bubblewrap
def test_the_solution_is_found_in_a_chatty_answer_and_an_early_exit_fails():
    draft, use = f"```python\n{HALF}```", "```python\nprint(double(1))\n```"
    main = 'if __name__ == "__main__":\n    input()\n'
    chatty = f"First:\n{draft}\nBetter:\n```py\n{RIGHT}{main}```\nUse it:\n{use}"
    exits = [HALF + "exit(0)", HALF + "import os; os._exit(0)"]
    assert scores(chatty, f"<think>{draft}</think>{RIGHT}", *exits, tests=ASSERTS) == [1, 1, 0, 0]
    assert scores(RIGHT, tests=None) == [None]


@needs_bubblewrap
def test_humanevals_rows_and_programs_that_read_their_input():
    check = "def check(candidate):\n    assert candidate(3) == 6"
    bodies = "    return 2 * x", "    return 0"
    assert scores(*bodies, prompt="def f(x):\n", tests=check, entry_point="f") == [1, 0]
    cases = {"inputs": ["2\n", "3\n"], "outputs": ["4\n", "6 \r\n"]}
    programs = "print(2 * int(open(0).read())); exit()", "print(int(input()) ** 2)"
    assert scores(*programs, tests=cases) == [1, 0.5]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("double(2) == 4", "runs no assert"),
        ("def check(candidate):\n    assert candidate(3) == 6", "runs no assert"),
        (["assert double(2) == "], "not valid Python"),
        ([{"input": [1, 2], "output": 3}], "an 'input' and an 'output' text"),
        ({"inputs": ["1"], "outputs": []}, "as many outputs"),
    ],
)
def test_tests_that_cannot_be_used_are_refused_with_their_line(project, cell, message):
    kit.write_lines(Path("tasks.jsonl"), [{"prompt": "a", "tests": x} for x in (ASSERTS, cell)])
    with pytest.raises(ray_rlhf.InputError, match=f"line 2: the column 'tests' .*{message}"):
        ray_rlhf.train("tiny.yaml", ["data.train=tasks.jsonl", "rewards=[{type: code}]"])


@pytest.mark.parametrize("seed", range(10))
def test_each_assert_of_a_script_passes_or_fails_on_its_own(seed):
    draw = random.Random(seed)
    truths = [draw.random() < 0.5 for _ in range(draw.randint(1, 6))]
    forms = ["n += 1\nassert n == {}", "for _ in [0]:\n    n += 1\n    assert n == {}, 'a\\nb'"]
    lines = [draw.choice(forms).format(n * true) for n, true in enumerate(truths, 1)]
    for case, true in zip(read_cases("\n".join(["n = 0", *lines])), truths, strict=True):
        if true:
            exec(case.source, {})
        else:
            with pytest.raises(AssertionError):
                exec(case.source, {})
