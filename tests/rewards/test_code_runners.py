"""The `code` reward judges test files as pytest does when the solution is in their process."""

import random
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.rewards.code_kit import HALF, RIGHT, needs_bubblewrap, scores

pytestmark = needs_bubblewrap
SOLUTION = """
import asyncio, collections, contextlib, dataclasses, enum, functools, json, logging, os, random
import re, time, warnings
RATE = 3
Pair = collections.namedtuple("Pair", "left right")
class Colour(enum.Enum):
    RED = 1
    BLUE = 2
class Empty(LookupError):
    def __init__(self, name):
        super().__init__(f"{name} is empty")
        self.name = name
class Stack:
    def __init__(self, *items): self.items = list(items)
    def __len__(self): return len(self.items)
    def __iter__(self): return reversed(self.items)
    def __contains__(self, item): return item in self.items
    def push(self, item): self.items.append(item)
    def pop(self):
        if not self.items: raise Empty("stack")
        return self.items.pop()
@dataclasses.dataclass(frozen=True, order=True)
class Vector:
    x: float
    y: float
    def __sub__(self, other): return Vector(self.x - other.x, self.y - other.y)
    def __mul__(self, scale): return Vector(self.x * scale, self.y * scale)
    def __abs__(self): return (self.x**2 + self.y**2) ** 0.5
def double(x): return FACTOR * x
def scaled(x): return RATE * x
def sort(items): items.sort(); return items
def split(x): return Pair(x, double(x))
def count(text): return collections.Counter(text)
def evens(limit): yield from range(0, limit, FACTOR)
def apply(function, *args): return function(*map(double, args))
def twice(function):
    @functools.wraps(function)
    def wrapper(*args): return double(function(*args))
    return wrapper
def parse(text): return json.loads(text)
def find(text): return re.search(r"\\d+", text)
def save(path, x): path.write_text(str(double(x)))
def load(name): return open(name).read()
def greet(): print("Hello,", input(), os.environ.get("MARK"))
def later(): return double(time.time())
def draw(): return random.random()
def old(): warnings.warn("old", DeprecationWarning); logging.getLogger("app").info("used")
def length(node): return 1 + length(node.next) if node else 0
async def fetch(x, then):
    await asyncio.sleep(0)
    return await then(double(x))
@contextlib.contextmanager
def logged(log):
    yield log
    log.append(FACTOR)
"""
PYTEST = """
import asyncio, copy, json, random, time
from unittest import mock
import numpy as np
import pytest
from solution import *
import solution

@pytest.fixture
def stack(): yield Stack(1, double(1))
@pytest.fixture(params=[2, 5])
def number(request): return request.param
class Node:
    def __init__(self, next=None): self.next = next

@pytest.mark.parametrize("x, wanted", [(0, 0), (1.5, 3.0), ("a", "aa"), ([1], [1, 1])])
def test_parametrized(x, wanted): assert double(x) == wanted
def test_fixture(number): assert double(number) == 2 * number
def test_default(x=2): assert double(x) == 4
def test_approx(): assert [double(0.1 + 0.2)] == pytest.approx([0.6])
def test_subtests(subtests):
    for x in (0, 1):
        with subtests.test(x=x): assert double(x) == 2 * x
class TestStack:
    def setup_method(self): self.empty = Stack()
    def test_order(self, stack): assert list(stack) == [2, 1] and len(stack) == 2 and 1 in stack
    def test_class(self): assert isinstance(self.empty, Stack) and not self.empty
    def test_attribute(self, stack):
        stack.items.append(7)
        assert stack.pop() == 7 and vars(stack) == {"items": [1, 2]}
    def test_copy(self, stack):
        copy.deepcopy(stack).pop()
        assert len(stack) == 2
    def test_error(self):
        with pytest.raises(Empty, match="stack is empty") as caught: self.empty.pop()
        assert isinstance(caught.value, LookupError) and caught.value.name == "stack"
def test_errors():
    with pytest.raises(TypeError): double(None)
    with pytest.raises(json.JSONDecodeError) as caught: parse("[")
    assert caught.value.pos == 1
    with pytest.raises(FileNotFoundError, match="absent"): load("absent")
def test_wrong_error():
    with pytest.raises(ValueError): double(None)
def test_in_place():
    items = [3, 1]
    assert sort(items) is items and items == [1, 3]
def test_operators():
    assert Vector(1, 2) * 2 == Vector(double(1), 4) != Vector(0, 0) < Vector(1, 0)
    assert abs(Vector(4, 5) - Vector(1, 1)) == 5 and len({Vector(1, 1), Vector(1, 1)}) == 1
def test_named_tuple():
    left, right = pair = split(2)
    assert pair == (2, 4) == (left, pair.right) and isinstance(pair, tuple)
def test_enum(): assert Colour(1) is Colour["RED"] and list(Colour) == [Colour.RED, Colour.BLUE]
def test_library_objects():
    assert count("aab").most_common(1) == [("a", 2)] and find("a12").group() == "12"
    assert list(evens(5)) == [0, 2, 4]
def test_numpy():
    np.testing.assert_array_equal(double(np.eye(2, dtype="int8")), [[2, 0], [0, 2]])
    array = np.array([2.0, 1.0])
    sort(array)
    assert array[0] == 1 and double(np.float32(1)).dtype == np.float32
def test_callback():
    assert apply(lambda x: double(x) + 1, 1) == 5 and length(Node(Node())) == 2
    apply(spy := mock.Mock(), 1)
    spy.assert_called_once_with(2)
def test_decorator():
    @twice
    def one(): return 1
    assert one() == 2 and one.__name__ == "one"
def test_context_manager():
    with logged(log := []): log.append(0)
    assert log == [0, 2]
def test_async():
    async def then(x):
        await asyncio.sleep(0.001)
        return x + 1
    assert asyncio.run(fetch(1, then)) == 3
def test_files(tmp_path, monkeypatch):
    save(tmp_path / "a", 2)
    monkeypatch.chdir(tmp_path)
    assert load("a") == (tmp_path / "a").read_text() == "4"
def test_terminal(capsys, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda: "you")
    monkeypatch.setenv("MARK", "!")
    greet()
    assert capsys.readouterr().out == "Hello, you !\\n"
def test_patches(monkeypatch):
    with mock.patch("time.time", return_value=5): assert later() == 10
    with mock.patch("solution.time.time", return_value=6): assert later() == 12
    with mock.patch("builtins.open", mock.mock_open(read_data="x")): assert load("a") == "x"
    monkeypatch.setattr(solution, "RATE", 4)
    assert scaled(1) == 4
def test_patches_are_undone(): assert later() > 100 and scaled(1) == 3
def test_seed():
    random.seed(1); first = draw(), random.random()
    random.seed(1); assert first == (random.random(), draw())
def test_warnings_and_logs(caplog):
    with caplog.at_level("INFO"), pytest.warns(DeprecationWarning, match="old"): old()
    assert caplog.messages == ["used"]
@pytest.mark.skip
def test_skipped(): assert False
@pytest.mark.xfail(raises=TypeError)
def test_expected_to_fail(): double(None)
"""
UNITTEST = """
import contextlib, io, unittest
from unittest.mock import patch
from solution import *

class Base(unittest.TestCase):
    def setUp(self): self.stack = Stack(double(1))
class Stacks(Base):
    def test_pop(self): self.assertEqual(self.stack.pop(), 2)
    def test_class(self): self.assertIsInstance(self.stack, Stack)
    def test_raises(self): self.assertRaisesRegex(Empty, "empty", Stack().pop)
    def test_near(self): self.assertAlmostEqual(double(0.1 + 0.2), 0.6)
    def test_tuple(self): self.assertTupleEqual(split(1), (1, 2))
    def test_each(self):
        for x in (0, 1, 0):
            with self.subTest(x=x): self.assertEqual(double(x), 2 * x)
    @patch("builtins.input", return_value="you")
    def test_prints(self, asked):
        with contextlib.redirect_stdout(io.StringIO()) as printed: greet()
        self.assertEqual(printed.getvalue(), "Hello, you None\\n")
    @unittest.skip("not yet")
    def test_skipped(self): self.fail()
    @unittest.expectedFailure
    def test_expected_to_fail(self): double(None)
class Prepared(unittest.TestCase):
    @classmethod
    def setUpClass(cls): assert double(1) == 2
    def test_zero(self): self.assertEqual(double(0), 0)
class Elsewhere(unittest.TestCase):
    @classmethod
    def setUpClass(cls): raise unittest.SkipTest
    def test_never(self): self.fail()
class Waiting(unittest.IsolatedAsyncioTestCase):
    async def test_fetch(self):
        self.assertIs(await fetch(1, then := unittest.mock.AsyncMock(return_value=None)), None)
        then.assert_awaited_with(2)
"""


def share_by_pytest(folder, solution, tests):
    folder.mkdir()
    (folder / "solution.py").write_text(solution)
    (folder / "test_it.py").write_text(tests)
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "--junitxml=out.xml"]
    subprocess.run([*command, "--tb=no"], cwd=folder, capture_output=True)
    cases = ElementTree.parse(folder / "out.xml").iter("testcase")
    marks = [{mark.tag for mark in case} for case in cases]
    counted = [not tags for tags in marks if "skipped" not in tags]
    return sum(counted) / len(counted)


@pytest.mark.parametrize("tests", [PYTEST, UNITTEST], ids=["pytest", "unittest"])
def test_the_score_is_the_share_that_pytest_passes(tmp_path, tests):
    solutions = [f"FACTOR = {factor}\n{SOLUTION}" for factor in (2, 3)]
    wanted = [share_by_pytest(tmp_path / str(n), text, tests) for n, text in enumerate(solutions)]
    assert wanted[0] > 0.95 and 0.2 < wanted[1] < 0.6
    assert scores(*solutions, tests=tests) == pytest.approx(wanted)


def test_async_tests_are_run():
    tests = "def test_two(): assert double(2) == 4\nasync def test_six(): assert double(3) == 6"
    assert scores(RIGHT, HALF, tests=tests) == [1, 0.5]


def test_a_row_whose_tests_are_all_skipped_has_no_score():
    tests = "import pytest\npytest.importorskip('absent')\ndef test_a(): assert double(2) == 4"
    assert scores(RIGHT, tests=tests) == [None]


def test_the_solution_may_build_the_tests_own_nodes():
    tests = "class Node:\n    def __init__(self, value): self.value = value\n"
    tests += "assert isinstance(node := wrap(1), Node) and node.value == 1"
    assert scores("def wrap(value): return Node(value)", tests=tests) == [1]


LEAVES = """None True -7 10**5000 -0.0 float('inf') 1j 'é\\ud800' b'\\xff' range(1,9,2)
    Decimal('1.10') Fraction(1,3) date(2020,2,29) datetime(2020,1,1,tzinfo=timezone.utc)
    timedelta(-1) PurePosixPath('a/b') int frozenset([1]) bytearray(b'a') {1,2} Counter('aab')"""
CONTAINERS = ["[{}, {}]", "({}, {})", "{{1: {}, (2,): {}}}", "deque([{}, {}], 5)"]
CONTAINERS += ["OrderedDict(b={}, a={})", "defaultdict(list, a={}, b={})"]


def random_value(draw, depth):
    if not depth or draw.random() < 0.2:
        return draw.choice(LEAVES.split())
    return draw.choice(CONTAINERS).format(*(random_value(draw, depth - 1) for _ in range(2)))


@pytest.mark.parametrize("seed", range(3))
def test_any_data_reaches_the_solution_and_comes_back_unchanged(seed):
    draw = random.Random(seed)
    modules = "collections", "datetime", "decimal", "fractions", "pathlib"
    imports = "".join(f"from {module} import *\n" for module in modules)
    solution = imports + "def show(value): return repr(value)\ndef make(text): return eval(text)"
    values = [random_value(draw, 4) for _ in range(40)]
    checks = [f"assert show({text}) == repr({text}) == repr(make({text!r}))" for text in values]
    assert scores(solution, tests=imports + "\n".join(checks)) == [1]
