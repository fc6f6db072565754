"""A run's identity: the settings and inputs that determine its weights."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray_rlhf.config.paths import CODE_KEYS, RUN_KEYS, input_paths, strings
from ray_rlhf.config.settings import Config
from ray_rlhf.config.syntax import flatten
from ray_rlhf.errors import InputError
from ray_rlhf.fingerprint import fingerprint
from ray_rlhf.redaction import is_unchanged, sealed, unsealed
from ray_rlhf.runs.checkpoints import Checkpoints
from ray_rlhf.runs.finished import Run
from ray_rlhf.storage import SUBFOLDERS, is_uri, local_path

# These change where a run goes and how fast it is, but not what it learns.
NEUTRAL = re.compile(
    r"output_dir|(cluster|learner|scorer|tracking|callbacks)\b.*|algorithm\.teacher_in"
    r"|rollout\.(workers|gpus|chunk_size|compile|cache_gb|kv_cache_tokens|vllm\b.*)|env\.workers"
    r"|rewards\.\d+\.(api_key|concurrency)"
    r"|train\.(checkpoint_every|keep_checkpoints|resume)"
)
_FREE_ON_RESUMING = re.compile(
    r"(eval|data\.(train|eval|eval_sets|template_date))\b.*|train\.(log_samples|keep_best|patience)|rollout\.engine"
    r"|.*[._]trust_remote_code|rewards\.\d+\.(timeout|retries|url|headers\..*)"
    r"|env\.(timeout|tools\.\d+\.mcp)|model\.special_tokens\b.*"
)
_ONLY_CHECKS = ("data.max_dropped",)  # a resumed run inherits these, but they may change
_CONTENT = "sha256:"
_BASE_CONFIG = "model.name's config.json"


class Identity:
    """A checkpoint resumes only under the same `values`. `changes` lists any differences."""

    def __init__(self, config: Config, rows_digest: str, scored: bool = False) -> None:
        """`config` is resolved. Files count by their content, so they may move.

        With `scored`, the rewards and sampling settings that only evaluation uses count too.
        """
        counted = [reward for reward in config.rewards if scored or not reward.eval_only]
        samples = config.online or (scored and "rollout" in config.roles)
        config = config.model_copy(update={"rewards": counted})
        self.values = _affecting_weights(config, samples, config.model_dump(mode="json"))
        # A checkpoint lacks settings that are newer than it. Those count only if they are not at
        # their default.
        given = config.model_dump(mode="json", exclude_defaults=True)
        given["model"].pop("revision", None)  # which is filled in for every hub model
        self.given = list(_affecting_weights(config, samples, given))
        paths = {dotted: str(path) for dotted, path in input_paths(config)}
        for dotted, owner, key in strings(config.model_dump()):
            if RUN_KEYS.fullmatch(dotted) and is_uri(owner[key]):
                paths[dotted] = local_path(owner[key])
        for dotted in paths.keys() & self.values.keys():
            if CODE_KEYS.fullmatch(dotted):  # the user's code may be fixed
                self.values[dotted] = Path(self.values[dotted]).name
            else:
                self.values[dotted] = _CONTENT + _weights_digest(Path(paths[dotted]))
        if (name := paths.get("model.name")) and (digest := _config_digest(Path(name))):
            self.values[_BASE_CONFIG] = digest
        self.values["data.train"] = _CONTENT + rows_digest
        if weights := config.data.weights:
            self.values["data.train's weights"] = [round(one / sum(weights), 9) for one in weights]
            self.given.append("data.train's weights")

    def changes(self, stored: dict[str, Any]) -> list[str]:
        return differences(stored, self.values, self.given)


def differences(stored: dict[str, Any], values: dict[str, Any], given: Iterable[str]) -> list[str]:
    found = []
    for name in dict.fromkeys([*stored, *given]):
        if name in _ONLY_CHECKS or is_unchanged(name, stored.get(name), values.get(name)):
            continue
        was, now = unsealed(name, stored.get(name)), unsealed(name, values.get(name))
        if _CONTENT in f"{was}{now}":
            also = ", or is tokenised differently now" if name.startswith("data.") else ""
            found.append(f"{name} has other content{also}")
        elif was == now:  # they differ in what is hidden
            found.append(f"{name} has changed")
        else:
            found.append(f"{name} was {_shown(was)} and is now {_shown(now)}")
    return found


def is_digest(value: Any) -> bool:
    """Whether a stored value stands for a file's content, and is no setting."""
    return isinstance(value, str) and value.startswith(_CONTENT)


def check_base(run: Run) -> None:
    """Refuse a run whose local base is no longer the one that it was trained on."""
    origin, base = Checkpoints(run.path / "checkpoints").origin(), run.config.model.name
    if not (origin and run.config.lora and Path(base).is_dir()) or run.config.rewrites_base:
        return
    now = {"model.name": _CONTENT + _weights_digest(Path(base))}
    now[_BASE_CONFIG] = _config_digest(Path(base))
    stored = {name: one for name, one in origin.settings.items() if name in now and _CONTENT in one}
    if changes := differences(stored, now, ()):
        raise InputError(
            f"{' and '.join(changes)} than when the run in {run.uri} was trained; restore {base}"
        )


def _config_digest(folder: Path) -> str:
    """Of what a model's config.json says, however it is laid out; empty if it has none."""
    with suppress(OSError, ValueError, AttributeError):
        config = json.loads((folder / "config.json").read_bytes())
        own = {key: one for key, one in config.items() if key != "transformers_version"}
        return _CONTENT + fingerprint([json.dumps(own, sort_keys=True).encode()])
    return ""


def _affecting_weights(config: Config, samples: bool, dumped: dict[str, Any]) -> dict[str, Any]:
    unused = [] if samples else ["rewards.", "rollout.", "env."]
    if not config.uses_sandbox:
        unused.append("sandbox.")
    if config.train.schedule == "constant" and not 0 < config.train.warmup_steps < 1:
        unused.append("train.steps")
    return {
        name: sealed(name, value)
        for name, value in flatten(dumped).items()
        if not (NEUTRAL.fullmatch(name) or _FREE_ON_RESUMING.fullmatch(name))
        and not name.startswith(tuple(unused))
    }


def _weights_digest(path: Path) -> str:
    folders = [path, *(path / name for name in SUBFOLDERS)]
    weights = sorted(file for folder in folders for file in folder.glob("*.safetensors"))
    return fingerprint([path] if path.is_file() else weights, ends_only=True)


def _shown(value: Any) -> str:
    return "unset" if value is None else f"{value!r:.60}"
