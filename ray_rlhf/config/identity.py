"""What a run's weights follow from. A checkpoint resumes only under the same."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ray_rlhf.config.paths import RUN_KEYS, input_paths, strings
from ray_rlhf.config.settings import Config
from ray_rlhf.places import SUBFOLDERS, fetched, is_address

# These say where a run goes and how fast, and not what it learns.
NEUTRAL = re.compile(
    r"output_dir|(cluster|learner|scorer|tracking)\b.*"
    r"|rollout\.(workers|gpus|chunk_size|compile|cache_gb)"
    r"|train\.(checkpoint_every|keep_checkpoints|resume)"
)
_FREE_ON_RESUMING = re.compile(
    r"(eval|data\.(train|eval))\b.*|train\.log_samples|.*\.trust_remote_code"
    r"|rewards\.\d+\.(timeout|retries|url)"
)
_SECRET = re.compile(r"\.args\..*(key|token|secret|password|auth)", re.IGNORECASE)
_CONTENT = "sha256:"
_SAMPLED_BYTES = 2**24


class Identity:
    def __init__(self, config: Config, rows_digest: str, scored: bool = False) -> None:
        """The settings are resolved. Files count by their content, so they may move.

        With `scored`, what only evaluation uses counts too.
        """
        counted = [reward for reward in config.rewards if scored or not reward.eval_only]
        samples = config.online or (scored and "rollout" in config.roles)
        config = config.model_copy(update={"rewards": counted})
        self.values = _weighty(config, samples, config.model_dump(mode="json"))
        # A setting that a checkpoint does not know is newer than it, and may be at its default.
        given = config.model_dump(mode="json", exclude_defaults=True)
        self.given = _weighty(config, samples, given).keys()
        places = {dotted: str(path) for dotted, path in input_paths(config)}
        for dotted, owner, key in strings(config.model_dump()):
            if RUN_KEYS.fullmatch(dotted) and is_address(owner[key]):
                places[dotted] = fetched(owner[key])
        for dotted in places.keys() & self.values.keys():
            if dotted.endswith(".path"):  # a reward's code may be mended
                self.values[dotted] = Path(self.values[dotted]).name
            else:
                self.values[dotted] = _CONTENT + _weights_digest(Path(places[dotted]))
        self.values["data.train"] = _CONTENT + rows_digest

    def changes(self, stored: dict[str, Any]) -> list[str]:
        return differences(stored, self.values, self.given)


def differences(stored: dict[str, Any], values: dict[str, Any], given: Iterable[str]) -> list[str]:
    found = []
    for name in dict.fromkeys([*stored, *given]):
        was, now = stored.get(name), values.get(name)
        if was != now and _CONTENT in f"{was}{now}":
            found.append(f"{name} has other content")
        elif was != now:
            found.append(f"{name} was {_shown(was)} and is now {_shown(now)}")
    return found


def flat(node: Any, prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted names."""
    if not isinstance(node, dict | list):
        return {prefix[:-1]: node}
    items = node.items() if isinstance(node, dict) else enumerate(node)
    return {k: v for key, value in items for k, v in flat(value, f"{prefix}{key}.").items()}


def shown_settings(config: Config) -> dict[str, Any]:
    """For a report or a tracker, which others may see. So without what may be a secret."""
    shown = flat(config.model_dump(mode="json"))
    for name, value in shown.items():
        if isinstance(value, str) and _SECRET.search(name):
            shown[name] = "(hidden)"
        elif isinstance(value, str) and re.match(r"\w+://", value):
            shown[name] = re.sub(r"(?<=//)[^/]*@|\?.*", "", value)
    return shown


def _weighty(config: Config, samples: bool, dumped: dict[str, Any]) -> dict[str, Any]:
    idle = [] if samples else ["rewards.", "rollout."]
    if config.train.schedule == "constant":
        idle.append("train.steps")
    return {
        name: value
        for name, value in flat(dumped).items()
        if not (NEUTRAL.fullmatch(name) or _FREE_ON_RESUMING.fullmatch(name))
        and not name.startswith(tuple(idle))
    }


def _weights_digest(path: Path) -> str:
    """Of both ends of each file, so that a large model need not be read whole."""
    digest, folders = hashlib.sha256(), [path, *(path / name for name in SUBFOLDERS)]
    weights = sorted(file for folder in folders for file in folder.glob("*.safetensors"))
    for name in [path] if path.is_file() else weights:
        with name.open("rb") as file:
            digest.update(file.read(_SAMPLED_BYTES))
            file.seek(max(name.stat().st_size - _SAMPLED_BYTES, _SAMPLED_BYTES))
            digest.update(file.read())
    return digest.hexdigest()


def _shown(value: Any) -> str:
    return "unset" if value is None else f"{value!r:.60}"
