"""The `code` reward: the forms of its tests and its solutions, and its three outcomes."""

import random
from pathlib import Path

import pytest

import ray_rlhf
from ray_rlhf.core.errors import RewardError
from ray_rlhf.core.records import Failed
from ray_rlhf.rewards.code import solution_of
from ray_rlhf.rewards.code_tests import read_tests
from tests import kit
from tests.rewards.code_kit import ASSERTS, HALF, RIGHT, needs_bubblewrap, scores

UNITTEST = """import unittest
class T(unittest.TestCase):
    def test_a(self): self.assertEqual(double(2), 4)
    def test_b(self): self.assertEqual(double(3), 6)
if __name__ == "__main__":
    unittest.main()
"""


def test_without_bubblewrap_the_run_refuses_unless_told_by_name(project, monkeypatch):
    monkeypatch.setenv("PATH", str(project))
    kit.write_lines(Path("tasks.jsonl"), [{"prompt": "the", "tests": ASSERTS}])
    given = ["cluster.inline=true", "data={train: tasks.jsonl}", "rewards=[{type: code}]"]
    with pytest.raises(ray_rlhf.InputError, match="apt install bubblewrap"):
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


@pytest.mark.parametrize(
    ("prompt", "response"),
    [
        ("Write f.", "Here it is: ```python\n{}```\nDone."),
        ("Write f.", "<answer>```python\n{}```</answer>"),
        ("Write f.", "In a ```python block:\n```\n{}```\nUse it:\n```\nf()\n```"),
        ("Write f.\n```python\n", "{}```\nThat is all."),
        ("Write f.\n```python", "\n{}```"),
        ("Write f.\n```python\n", "```python\n{}```"),
        ("Write f.\n```python\n", "Sure:\n```python\n{}```"),
        ("Write f.", "I start with ```python\n```python\n{}```"),
        ("Write f in a ```python block.\n", "```python\n{}```"),
    ],
)
@pytest.mark.parametrize("code", ["def f():\n    pass\n", "async def f():\n    pass\n"])
def test_a_block_is_found_wherever_its_fence_opens(prompt, response, code):
    assert solution_of(kit.sample(prompt=prompt, text=response.format(code))) == code


def test_an_example_with_an_async_main_is_not_the_solution():
    response = f"```python\n{RIGHT}```\n```python\nasync def main():\n    double(1)\n```"
    assert solution_of(kit.sample(text=response)) == RIGHT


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
        ("import no_such_package\nassert double(2) == 4", "'no_such_package', which is not inst"),
        ("from maths import double\nassert double(2) == 4", "'maths', which is not installed"),
        ("def test_a(mocker): assert double(2) == 4", "no fixture 'mocker'"),
        ("class Checks:\n    def test_a(self): assert double(2) == 4", "runs no assert"),
        ("class Square(Shape): pass\nassert Square().sides", "extends one of the solution's"),
        ("import threading\nassert double(2) == 4", "uses threading"),
    ],
)
def test_tests_that_cannot_be_used_are_refused(cell, message):
    with pytest.raises(ray_rlhf.InputError, match=message):
        read_tests(cell)


def test_a_row_whose_tests_cannot_be_used_is_left_out_and_many_refuse_the_run(project):
    cells = [ASSERTS] * 30 + ["import threading\nassert double(2) == 4"]
    rows = [{"prompt": f"task {n}", "tests": cell} for n, cell in enumerate(cells)]
    kit.write_lines(Path("tasks.jsonl"), rows)
    settings = ["data.train=tasks.jsonl", "rewards=[{type: code}]"]
    printed = " ".join(kit.command("data", "tiny.yaml", *settings).stdout.split())
    assert "1 dropped, as the column 'tests' uses threading" in printed
    with pytest.raises(ray_rlhf.InputError, match=r"uses threading.*line 31.*`isolated` to false"):
        ray_rlhf.train("tiny.yaml", [*settings, "data.max_dropped=0"])


@needs_bubblewrap
@pytest.mark.parametrize("seed", range(5))
def test_each_assert_of_a_script_passes_or_fails_on_its_own(seed):
    draw = random.Random(seed)
    truths = [draw.random() < 0.5 for _ in range(draw.randint(1, 6))]
    forms = ["n += 1\nassert n == {}", "for _ in [0]:\n    n += 1\n    assert n == {}, 'a\\nb'"]
    lines = [draw.choice(forms).format(n * true) for n, true in enumerate(truths, 1)]
    assert scores("", tests="\n".join(["n = 0", *lines])) == [sum(truths) / len(truths)]


@needs_bubblewrap
def test_a_check_after_a_scripts_last_assert_counts():
    tests = "def more(): assert double(3) == 6\nassert double(2) == 4\nmore()"
    assert scores(RIGHT, HALF, tests=tests) == [1, 0]


@needs_bubblewrap
def test_mbpps_tests_may_use_the_solutions_imports_and_a_built_in_name():
    assert scores("def sum(a, b): return a * b", "", tests=["assert sum(2, 3) == 6"]) == [1, 0]
    tests = ["assert math.isclose(root(2), 1.414, rel_tol=0.001)"]
    assert scores("import math\nroot = math.sqrt", tests=tests) == [1]
    tests = ["assert test_twice([1, 1]) == True"]
    assert scores("def test_twice(xs): return len(set(xs)) < len(xs)", tests=tests) == [1]


@needs_bubblewrap
@pytest.mark.parametrize("tests", [ASSERTS, [{"input": "", "output": "4"}] * 3])
def test_a_program_that_reaches_a_limit_has_failed(tests):
    assert scores("while True: pass", tests=tests, seconds=1) == [Failed("the program did not end")]
    chatty = "while True: print('x' * 999)"
    assert scores(chatty, tests=tests) == [Failed("the program printed too much")]


@needs_bubblewrap
@pytest.mark.parametrize(
    "tests",
    [["assert f()"] * 80, "assert f()\n" * 80, [{"input": n, "output": 1} for n in range(80)]],
    ids=range(3),
)
def test_a_loop_that_fails_just_in_time_is_not_run_for_every_test(tests):
    slow = "import time\ndef f():\n    time.sleep(0.15)\nif __name__ == '__main__':\n    f()"
    assert scores(slow, tests=tests, seconds=0.3) == [Failed("the program did not end")]


@needs_bubblewrap
def test_tests_whose_own_import_fails_raise_and_are_not_blamed_on_the_response():
    with pytest.raises(RewardError, match=r"cannot run .*ImportError.*nothing"):
        scores(RIGHT, tests="from math import nothing\nassert double(2) == 4")


@needs_bubblewrap
def test_tests_that_need_the_solution_in_their_process_run_if_that_is_allowed():
    tests = "class Square(Shape):\n    sides = 4\nassert Square().corners() == 4"
    shape = "class Shape:\n    def corners(self): return {}"
    responses = shape.format("self.sides"), shape.format(3)
    assert scores(*responses, tests=tests, isolated=False) == [1, 0]
