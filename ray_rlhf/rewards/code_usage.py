"""What a file of Python tests uses: the solution's names, packages, patches and shared state."""

import ast
import builtins
import re
import sys
from functools import cache, cached_property
from importlib.machinery import PathFinder

from ray_rlhf.core.errors import Dropped
from ray_rlhf.envs.sandbox.bubblewrap import PACKAGES

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_USUAL_NAMES = {name: name for name in (*sys.stdlib_module_names, "numpy", "pytest")}
_USUAL_NAMES |= {"np": "numpy", "pd": "pandas"}
# The harness cannot copy these packages' objects, and it passes on only one call at a time.
_NEED_ONE_PROCESS = re.compile(
    r"(pandas|polars|torch|jax|tensorflow|sympy|sklearn|networkx|matplotlib|PIL|scipy\.sparse"
    r"|threading|multiprocessing|concurrent|asyncio\.(gather|create_task|wait|wait_for|TaskGroup)"
    r"|inspect|doctest|pickle|weakref|dataclasses\.(asdict|astuple|fields|replace))\b"
)
_PATCHES = re.compile(r"mock\.patch(\.object|\.multiple)?$|\.setattr$")
_STATES = {
    "environment": "environ getenv setenv delenv",
    "folder": "chdir getcwd cwd",
    "arguments": "argv",
}


def dotted(node: ast.expr) -> str:
    """`a.b.c` for that expression. What is not a name is left empty, as in `.c` for `f().c`."""
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


class Usage:
    """Scopes are ignored: a name that the file binds anywhere is taken to be its own."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree, self.nodes = tree, list(ast.walk(tree))
        self.imported: dict[str, str] = {}  # the full name for each name that an import binds
        self.words_in_strings: set[str] = set()
        self.calls = [node for node in self.nodes if isinstance(node, ast.Call)]
        self.attributes = [node for node in self.nodes if isinstance(node, ast.Attribute)]
        read, bound = set(), set()
        for node in self.nodes:
            match node:
                case ast.Constant(str(text)):
                    self.words_in_strings.update(re.findall(r"\w+", text))
                case ast.Name(name, ast.Load()):
                    read.add(name)
                case ast.Name(name) | ast.arg(name):
                    bound.add(name)
                case ast.Import(aliases):
                    for alias in aliases:
                        full = alias.name if alias.asname else alias.name.partition(".")[0]
                        self.imported[alias.asname or full] = full
                case ast.ImportFrom(module, aliases):
                    for alias in aliases:
                        self.imported[alias.asname or alias.name] = f"{module}.{alias.name}"
                case _ if isinstance(getattr(node, "name", None), str):
                    bound.add(node.name)  # type: ignore[attr-defined]
        self.free = read - bound - self.imported.keys()
        self.words = read | bound | {node.attr for node in self.attributes}
        self.called = {dotted(call.func) for call in self.calls}
        self.called_with_arguments = {dotted(call.func) for call in self.calls if call.args}

    def mentions(self, words: str) -> bool:
        return not self.words.isdisjoint(words.split())

    @cached_property
    def implied_modules(self) -> dict[str, str]:
        """MBPP's tests call `math.isclose`, and leave the import to the solution."""
        owners = {dotted(node.value) for node in self.attributes} & self.free - self.called
        return {name: _USUAL_NAMES[name] for name in sorted(owners) if name in _USUAL_NAMES}

    @property
    def uses_solution(self) -> bool:
        """Whether it names anything of the solution's that is not also a built-in name."""
        return any(map(self._is_solutions, [*self.free, *self.imported]))

    @property
    def required_imports(self) -> tuple[str, ...]:
        """Those at the top level. Others may be guarded, or never reached."""
        statements = [
            ast.unparse(node)
            for node in self.tree.body
            if (modules := _modules_of(node)) and "solution" not in modules
        ]
        return (*statements, *(f"import {name}" for name in self.implied_modules.values()))

    @property
    def states(self) -> tuple[str, ...]:
        """The state of their process that the tests set or read."""
        words = self.words | self.words_in_strings
        found = [state for state, names in _STATES.items() if words.intersection(names.split())]
        called = set(map(self._full_name, self.called))
        return (*found, *(name for name in ("random", "numpy.random") if f"{name}.seed" in called))

    @cached_property
    def patched(self) -> tuple[str, ...]:
        """The full names that it replaces in libraries. The solution's own need no listing."""
        stored = [dotted(node) for node in self.attributes if isinstance(node.ctx, ast.Store)]
        targets = [self._full_name(name) for name in stored if self._is_librarys(name)]
        for call in self.calls:
            name = dotted(call.func)
            if not _PATCHES.search(self._full_name(name)):
                continue
            match call.args:
                case [ast.Constant(str(target)), *_] if not name.endswith("multiple"):
                    targets.append(target)
                case [owner, ast.Constant(str(attribute)), *_] if not name.endswith("patch"):
                    if self._is_librarys(dotted(owner)):
                        targets.append(f"{self._full_name(dotted(owner))}.{attribute}")
                case _:
                    raise _needs_one_process(f"calls {name} without one literal name to patch")
        return tuple(name for name in dict.fromkeys(targets) if not name.startswith("solution."))

    def require_packages(self) -> None:
        guarded = {
            inner
            for node in self.nodes
            if isinstance(node, ast.Try | ast.If)
            for inner in ast.walk(node)
        }
        modules = [name for node in self.nodes if node not in guarded for name in _modules_of(node)]
        for name in (*modules, *self.implied_modules.values()):
            _require_package(name, "imports")

    def require_separable(self) -> None:
        """Drop tests that would misjudge a solution that is in another process."""
        used = filter(self._is_librarys, map(dotted, self.attributes))
        names = [*self.imported.values(), *map(self._full_name, used)]
        names += [name for node in self.nodes for name in _modules_of(node)]
        for name in names:
            if found := _NEED_ONE_PROCESS.match(name):
                raise _needs_one_process(f"uses {found[0]}")
        for node in self.nodes:
            for base in node.bases if isinstance(node, ast.ClassDef) else ():
                if self._is_solutions(dotted(base).partition(".")[0]):
                    raise _needs_one_process("extends one of the solution's classes")
        for target in self.patched:
            if target.startswith("__main__."):
                raise Dropped("patches __main__", "name the response's module 'solution'")
            _require_package(target, "patches")

    def _full_name(self, name: str) -> str:
        root, dot, rest = name.partition(".")
        return (self.imported | self.implied_modules).get(root, root) + dot + rest

    def _is_librarys(self, name: str) -> bool:
        root = name.partition(".")[0]
        return root in self.imported or root in self.implied_modules

    def _is_solutions(self, name: str) -> bool:
        if name in self.imported:
            return self.imported[name].partition(".")[0] == "solution"
        return name in self.free and name not in self.implied_modules and name not in dir(builtins)


def _modules_of(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return ["." if node.level else str(node.module)]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def _require_package(name: str, verb: str) -> None:
    if not _is_installed(name.partition(".")[0]):
        raise Dropped(
            f"{verb} '{name}', which is not installed",
            "install what the tests import, or call it 'solution' if it means the response's code",
        )


@cache
def _is_installed(package: str) -> bool:
    """As the sandbox sees it, which is without the project's folder and editable installs."""
    if package == "solution" or package in sys.stdlib_module_names:
        return True
    return bool(package and PathFinder.find_spec(package, PACKAGES))


def _needs_one_process(cause: str) -> Dropped:
    return Dropped(
        f"{cause}, and so needs the solution in its own process",
        "set the reward's `isolated` to false, which lets a solution tamper with its tests",
    )
