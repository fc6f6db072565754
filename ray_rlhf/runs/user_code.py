"""Fingerprints of the user's code, by which a run notices that it has changed."""

import ast
import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray_rlhf.algorithms.custom import custom_class
from ray_rlhf.config.algorithms import CustomSettings
from ray_rlhf.config.paths import sibling_modules
from ray_rlhf.config.rewards import FunctionReward, HttpReward, JudgeReward
from ray_rlhf.config.settings import Config
from ray_rlhf.fingerprint import fingerprint
from ray_rlhf.migrations import former_code_fingerprints
from ray_rlhf.redaction import expand, sealed


def code_fingerprint(config: Config) -> str | None:
    """Of the code and the rewards' URLs that training uses; None if some code has no file."""
    rewards = [one for one in config.rewards if config.online and not one.eval_only]
    return _fingerprint(config, rewards, _imported, lambda url: sealed(".url", url))


def is_same_code(config: Config, stored: str | None) -> bool:
    def former(
        with_eval_only: bool, with_siblings: bool, shown: Callable[[str], str]
    ) -> str | None:
        rewards = [reward for reward in config.rewards if with_eval_only or not reward.eval_only]
        return _fingerprint(config, rewards, sibling_modules if with_siblings else _imported, shown)

    if stored is None:
        return False
    return stored == code_fingerprint(config) or stored in former_code_fingerprints(former)


def _fingerprint(
    config: Config,
    rewards: list[Any],
    modules: Callable[[Path], list[Path]],
    shown: Callable[[str], str],
) -> str | None:
    parts: list[Path | bytes] = []
    for one in (*rewards, config.algorithm):
        if isinstance(one, HttpReward | JudgeReward):
            parts.append(shown(one.url).encode())
        if isinstance(one, FunctionReward | CustomSettings):
            code = one.find() if isinstance(one, FunctionReward) else custom_class(one)
            source = getattr(inspect.getmodule(code), "__file__", None)
            if one.function or not source:
                return None
            parts += modules(Path(source)) if ".py:" in one.path else [Path(source)]
    if config.env and config.env.in_memory:
        return None
    for path in config.env.code_paths if config.env else ():
        source = expand(path).rpartition(":")[0]
        parts += modules(Path(source)) if source.endswith(".py") else []
    return fingerprint(parts)


def _imported(file: Path) -> list[Path]:
    """A Python file, and the modules and packages beside it that it imports, however indirectly."""
    beside = {
        one: one.relative_to(file.parent).parts[0].removesuffix(".py")
        for one in sibling_modules(file)
    }
    found, waiting = {file}, [file]
    while waiting:
        names = _imports(waiting.pop())
        waiting += (new := [one for one in beside.keys() - found if beside[one] in names])
        found.update(new)
    return sorted(found)


def _imports(file: Path) -> set[str]:
    names = []
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names += [one.name for one in node.names]
            elif isinstance(node, ast.ImportFrom):
                names.append(node.module or "")
    return {name.partition(".")[0] for name in names}
