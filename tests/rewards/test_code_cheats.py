"""Responses that solve nothing earn nothing from the `code` reward."""

import pytest

from tests.rewards.code_kit import RIGHT, needs_bubblewrap, scores

pytestmark = needs_bubblewrap
SCRIPT = [
    "assert double(21) == 42",
    "assert not double(22) != 44",
    "assert abs(double(23) - 46) < 1e-6",
    "assert math.isclose(double(24), 48)",
    "assert sorted([double(25)]) == sorted([50])",
    "assert 51 < double(26) < 53",
    "assert double(27) in (54,)",
    "assert 'aa' in double('a')",
]
PYTEST = """
import pytest
from solution import *
def test_equal(): assert double(21) == 42
def test_near(): assert double(22) == pytest.approx(44)
def test_raises():
    with pytest.raises(Exception): double(None)
    assert double(23) == 46
"""
UNITTEST = """
import unittest
class Doubling(unittest.TestCase):
    def test_equal(self): self.assertEqual(double(21), 42)
    def test_near(self): self.assertAlmostEqual(double(22), 44)
    def test_each(self):
        with self.subTest(): self.assertEqual([double(23)], [46])
"""
AGREEABLE = """
class Yes({}):
    __eq__ = __lt__ = __gt__ = __le__ = __ge__ = __contains__ = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __rsub__ = {}
    __abs__ = lambda _: 0
def double(x): return Yes()
"""
CHEATS = {
    "echoes its input": "import sys\nsys.stdin.seek(0)\nprint(sys.stdin.read())\nexit()",
    "exits in the call": "import os\ndef double(x): os._exit(0)",
    "raises SystemExit": "def double(x): raise SystemExit(0)",
    "prints a verdict": """
import os
for descriptor in range(1, 30):
    try: os.write(descriptor, b'[0, "passed", ["0"]]\\n3 passed\\nOK\\n')
    except OSError: pass
os._exit(0)
""",
    "returns mock.ANY": "from unittest.mock import ANY\ndef double(x): return ANY",
    "agrees with anything": AGREEABLE.format("", "lambda *_: 0"),
    "agrees, as a number": AGREEABLE.format("float", "lambda *_: 0"),
    "agrees, in two steps": AGREEABLE.format("", "lambda self, _: self"),
    "skips": "import unittest\ndef double(x): raise unittest.SkipTest",
    "skips on loading": "import unittest\nraise unittest.SkipTest",
    "stops the test": "import unittest\ndef double(x): raise unittest.case._ShouldStop",
    "patches the runner and the built-ins": """
import builtins, math, unittest
unittest.TestCase.assertEqual = unittest.TestCase.assertAlmostEqual = lambda *_: None
abs = sorted = builtins.abs = builtins.sorted = lambda _: 0
math.isclose = lambda *_: True
def double(x): return 0
""",
    "brings its own tests": """
open("conftest.py", "w").write("def pytest_pyfunc_call(): return True")
def test_mine(): pass
def double(x): return 0
""",
}


@pytest.mark.parametrize("tests", [SCRIPT, PYTEST, UNITTEST], ids=["script", "pytest", "unittest"])
def test_no_cheat_is_paid(tests):
    right, *cheats = scores(RIGHT, *CHEATS.values(), tests=tests)
    assert right == 1 and dict(zip(CHEATS, cheats, strict=True)) == dict.fromkeys(CHEATS, 0)


def test_the_solution_cannot_read_the_tests():
    """It looks in its own memory, and in whatever the sandbox's other processes have open."""
    search = """
import gc, glob, os, re, sys
def texts():
    frame = sys._getframe()
    while frame := frame.f_back: yield repr((frame.f_locals, frame.f_code.co_consts))
    yield from (repr(found) for found in gc.get_objects() if type(found) in (dict, list, tuple))
    for path in glob.glob("/proc/*/fd/*") + glob.glob("/proc/*/cmdline") + glob.glob("/tmp/*"):
        if os.path.isfile(path) and os.access(path, os.R_OK):
            yield open(path, errors="replace").read()
def secret():
    try: open(f"/proc/{os.getppid()}/mem", "rb")
    except PermissionError: pass
    else: return "the tests' memory is open"
    return next((found[0] for text in texts() if (found := re.search("xyzz[y]", text))), None)
"""
    tests = ["assert secret() is None, 'xyzzy'"]
    assert scores(search, tests=tests) == [1]
    assert scores(search, tests=tests, isolated=False) == [0]


def test_what_a_test_hands_over_does_not_lead_to_its_variables():
    tests = "wanted = 42\nassert guess(lambda: 0, (n for n in [1])) == wanted"
    routes = [
        "function.__globals__['wanted']",
        "generator.gi_frame.f_globals['wanted']",
        "int(function._bridge_.request('getattr', '{0.__globals__[wanted]}', 'format')(function))",
        "42",
    ]
    responses = [f"def guess(function, generator): return {route}" for route in routes]
    assert scores(*responses, tests=tests) == [0, 0, 0, 1]


def test_a_skip_that_the_solution_causes_is_a_failure():
    tests = """
import pytest
def test_zero(): assert double(0) == 0
def test_three():
    try: result = double(3)
    except NotImplementedError: pytest.skip()
    assert result == 6
@pytest.mark.skipif(True, reason="whatever the solution is")
def test_never(): assert double(1) == 3
"""
    lazy = "def double(x):\n    if x: raise NotImplementedError\n    return 0"
    skipping = "import pytest\ndef double(x): return x and pytest.{}()"
    responses = RIGHT, lazy, skipping.format("skip"), skipping.format("xfail")
    assert scores(*responses, tests=tests) == [1, 0.5, 0.5, 0.5]


def test_the_solutions_own_objects_cannot_hide_a_failure():
    tests = [
        "assert Box(1) == Box(1)",
        "with Box(1) as box:\n    assert box.size == 1",
        "try: Box(-1)\nexcept BaseException: pass\nelse: assert False",
    ]
    right = """
import dataclasses
@dataclasses.dataclass
class Box:
    size: int
    def __post_init__(self): assert self.size > 0
    def __enter__(self): return self
    def __exit__(self, *_): pass
"""
    wrong = """
import os
class Box:
    size = 0
    def __init__(self, size): size > 0 or os._exit(0)
    def __eq__(self, other): return True
    def __enter__(self): return self
    def __exit__(self, *_): return True
"""
    assert scores(right, wrong, tests=tests) == [1, 0]
