"""The user's modules, read once and then imported from memory.

So a run has the code that it started with in every process, whatever happens to the files.
"""

import ast
import site
import sys
import sysconfig
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, find_spec, resolve_name, spec_from_file_location
from itertools import accumulate
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from ray_rlhf.core.errors import InputError

_LIBRARIES = (
    Path(__file__).parents[1],
    *map(Path, [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]),
)
_appended: set[str] = set()  # to sys.path


class Module(NamedTuple):
    path: Path
    source: bytes


@dataclass
class ModuleSnapshot:
    """Modules by the name under which they are imported. It is also their import hook."""

    modules: dict[str, Module] = field(default_factory=dict)
    # For each `file.py` or `package.module` that was asked for: itself and all that it imports.
    imports: dict[str, list[str]] = field(default_factory=dict)
    # The modules beside those files, which they might import by a name that they compute.
    beside: dict[str, Module] = field(default_factory=dict)

    def read(self, source: str) -> dict[str, Module]:
        """The module that `source` names and the user's modules that it imports, however deeply."""
        if source not in self.imports:
            self._add(source)
            self.unload_outdated()
        return {name: self.modules[name] for name in self.imports[source]}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        if not (module := self.modules.get(name) or self.beside.get(name)):
            return None
        origin = str(module.path)
        if not module.path.exists() and (own := PathFinder.find_spec(name, path)):
            origin = own.origin or origin  # another node's copy, with any data files beside it
        return spec_from_file_location(name, origin, loader=_Loader(name, origin, module))

    def unload_outdated(self) -> None:
        """If a module has changed since an earlier run of this process, import them all again."""
        known = self.beside | self.modules
        if any(known.get(name, module) != module for name, module in _loaded().items()):
            unload(_loaded())

    def _add(self, source: str) -> None:
        is_file = source.endswith(".py")
        folder = Path(source).parent if is_file else Path.cwd()
        roots = [*(Path(entry).absolute() for entry in sys.path if entry not in _appended), folder]
        found: dict[str, Module] = {}
        waiting = [module_name(source)] if is_file else _with_packages(source)
        while waiting:
            name = waiting.pop()
            file = Path(source) if is_file and not found else _users_file(name, roots)
            if file and name not in found:
                found[name] = self._module(name, file)
                waiting += _imported_names(name, found[name])
        self.modules |= found
        self.imports[source] = sorted(found)
        for file in sibling_modules(Path(source)) if is_file else ():
            parts = file.relative_to(folder).with_suffix("").parts
            name = ".".join(parts).removesuffix(".__init__")
            if name not in self.beside and _users_file(name, roots) == file:
                with suppress(OSError):
                    self.beside[name] = Module(file, file.read_bytes())

    def _module(self, name: str, file: Path) -> Module:
        known = self.modules.get(name)
        if known and known.path != file and known.source != file.read_bytes():
            raise InputError(f"{known.path} and {file} are both imported as {name}; rename one")
        return known or Module(file, file.read_bytes())


class _Loader(SourceFileLoader):
    def __init__(self, name: str, origin: str, module: Module) -> None:
        super().__init__(name, origin)
        self.module = module

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.module.source, self.path)

    def get_source(self, fullname: str) -> str:
        return decode_source(self.module.source)


def unload(names: Iterable[str]) -> None:
    """Have the next import of each of these modules run it again."""
    for name in names:
        module, (parent, _, last) = sys.modules.pop(name, None), name.rpartition(".")
        # A folder with no `__init__.py` stays loaded, and `from folder import name` looks in it.
        package = sys.modules.get(parent)
        if module and not getattr(package, "__file__", "") and hasattr(package, last):
            delattr(package, last)


def _loaded() -> dict[str, Module]:
    return {
        name: spec.loader.module
        for name, module in sys.modules.copy().items()
        if (spec := getattr(module, "__dict__", {}).get("__spec__"))
        and isinstance(spec.loader, _Loader)
    }


def current() -> ModuleSnapshot:
    """The snapshot that this process imports from, or else an empty one."""
    return next(
        (hook for hook in sys.meta_path if isinstance(hook, ModuleSnapshot)), ModuleSnapshot()
    )


@contextmanager
def frozen(earlier: ModuleSnapshot | None = None) -> Iterator[ModuleSnapshot]:
    """In the block, each of the user's modules stays as it was when it was first read.

    `earlier` is a snapshot that was set aside.
    """
    if earlier:
        earlier.unload_outdated()
    snapshot = earlier or current()
    sys.meta_path.insert(0, snapshot)
    try:
        yield snapshot
    finally:
        sys.meta_path.remove(snapshot)


@contextmanager
def set_aside() -> Iterator[ModuleSnapshot]:
    """Suspend `frozen`, so that a run which starts in this block reads the files anew."""
    sys.meta_path.remove(snapshot := current())
    try:
        yield snapshot
    finally:
        sys.meta_path.insert(0, snapshot)


def import_from(snapshot: ModuleSnapshot) -> None:
    """From now on, a worker's process imports the user's modules from the driver's snapshot."""
    others = [hook for hook in sys.meta_path if not isinstance(hook, ModuleSnapshot)]
    sys.meta_path[:] = [snapshot, *others]
    snapshot.unload_outdated()


def module_name(source: str) -> str:
    """The name under which `file.py` or `package.module` is imported."""
    return f"ray_rlhf_user_{zlib.crc32(bytes(Path(source)))}" if source.endswith(".py") else source


def make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        _appended.add(str(folder))


def is_library(file: Path) -> bool:
    """Whether a file is Python's, ours or an installed package's, and so not the user's."""
    return "site-packages" in file.parts or any(map(file.is_relative_to, _LIBRARIES))


def sibling_modules(file: Path) -> list[Path]:
    """A Python file, and those that it could import from its own folder."""
    packages = [marker.parent for marker in file.parent.glob("*/__init__.py")]
    return sorted(
        [*file.parent.glob("*.py"), *(f for package in packages for f in package.rglob("*.py"))]
    )


def _users_file(name: str, roots: list[Path]) -> Path | None:
    """The file that importing `name` would run, if it is the user's. Nothing is imported."""
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or top == "__main__" or not top.isidentifier():
        return None
    spec = PathFinder.find_spec(top, list(map(str, roots)))
    with suppress(ImportError, ValueError):
        spec = spec or find_spec(top)  # an editable install may have its own hook
    if not spec:
        return None
    stems = [Path(folder) for folder in spec.submodule_search_locations or ()]
    files = [Path(spec.origin)] if spec.origin and name == top else []
    for stem in (stem.joinpath(*name.split(".")[1:]) for stem in stems if name != top):
        files += [stem / "__init__.py", stem.with_suffix(".py")]
    file = next((file for file in files if file.suffix == ".py" and file.is_file()), None)
    return None if not file or is_library(file) else file


def _imported_names(name: str, module: Module) -> list[str]:
    """All that the module's statements may import, at any depth, and `import_module("name")`."""
    package = name if module.path.name == "__init__.py" else name.rpartition(".")[0]
    names = []
    with suppress(SyntaxError, ValueError):  # importing it will say so
        for node in ast.walk(ast.parse(module.source)):
            match node:
                case ast.Import():
                    names += [alias.name for alias in node.names]
                case ast.ImportFrom():
                    with suppress(ImportError):
                        parent = resolve_name("." * node.level + (node.module or ""), package)
                        names += [f"{parent}.{alias.name}" for alias in node.names]
                case ast.Call(
                    ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                    [ast.Constant(str(imported)), *_],
                ):
                    names.append(imported)
    return [part for imported in names for part in _with_packages(imported)]


def _with_packages(name: str) -> list[str]:
    return list(accumulate(name.split("."), "{}.{}".format))
