"""All that the stored runs and sweeps of earlier releases need, applied once on opening.

No file is rewritten, so a finished run may be read-only. Settings here are by dotted name.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import yaml

from ray_rlhf.config.secrets import is_only_hidden, sealed
from ray_rlhf.core.fingerprint import fingerprint
from ray_rlhf.core.redaction import HIDDEN, announced_secrets, expand
from ray_rlhf.core.storage import SUBFOLDERS

T = TypeVar("T")
Record = dict[str, Any]

# Format 1 kept parts of its record in these.
FORMER_FILES = ("held_out.sha256", "stage.json")
# In a record of format 1: one hash of the code and the URLs that training used, or None.
_CODE = "reward_code"
# How a run behaved before each of these was a setting.
_BEFORE_THE_SETTING = {"data.max_dropped": 1.0}


def settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Those of a run, of a checkpoint, or that a sweep's trials share."""
    migrated = _BEFORE_THE_SETTING | stored
    quantized = stored.get("model.quantization", "none") != "none"
    # Without the setting the experts were left whole, and `auto` meant true.
    migrated["model.quantize_experts"] = bool(stored.get("model.quantize_experts", not quantized))
    if stored.get("algorithm.kl_target") and not stored.get("algorithm.kl_coef"):
        migrated["algorithm.kl_target"] = None  # it had no effect
    for name, value in stored.items():
        if value == "failed" and re.fullmatch(r"rewards\.\d+\.id", name):
            migrated[name] = "function"  # `reward/failed` is now a built-in metric
    return migrated


def config_file(stored: dict[str, Any], written: float) -> dict[str, Any]:
    """A config.yaml's settings, with the time at which it was written."""
    date = datetime.fromtimestamp(written).isoformat(timespec="seconds")
    return {"data.template_date": date} | settings(stored)


def is_yaml_1_1(content: bytes) -> bool:
    """Whether this is a run's config.yaml that names no version of YAML."""
    return bool(re.match(rb"# The settings of this ray-rlhf run, resolved\..*\nseed:", content))


def yaml_1_1_scalar(spelt: str, value: Any) -> Any:
    """Such a file has no quotes around text like `089`, whose `value` in YAML 1.2 is a number."""
    is_exponent = re.fullmatch(r"[-+]?[\d.]+[eE][-+]?\d+", spelt)  # always read as a number
    return yaml.safe_load(spelt) if isinstance(value, int | float) and not is_exponent else value


def record(stored: dict[str, Any]) -> Record:
    """The record in a checkpoint's state.json or in a run's origin.json."""
    if "inputs" in stored:
        return dict(stored["inputs"])
    return settings(stored["settings"]) | {_CODE: stored[_CODE]}


def from_config(recorded_settings: Record) -> Record:
    """The record of a run of format 1 that has only its config.yaml left."""
    return recorded_settings | {_CODE: None}


def sweep_record(stored: dict[str, Any]) -> Record:
    """That in sweep.json. Format 1 numbered the rewards that only evaluate too."""
    if stored["format"] > 1 or not stored["basis"]:
        return dict(stored["basis"])
    basis, keys = {"eval.samples_per_prompt": 1} | settings(stored["basis"]), dict[str, str]()
    while f"{(old := f'rewards.{len(keys)}.')}id" in basis:
        summed = sum(not key.startswith("rewards.(") for key in keys.values())
        key = f"({basis[f'{old}id']})" if basis.get(f"{old}eval_only") else summed
        keys[old] = f"rewards.{key}."
    rename = partial(re.sub, r"^rewards\.\d+\.", lambda found: keys.get(found[0], found[0]))
    return {rename(name): value for name, value in basis.items()} | {_CODE: None}


def with_trials_code(sweep: Record, trial: Record) -> Record:
    """A sweep of format 1 left its code to its trials' records. They share it, unless searched."""
    is_searched = any(re.match(r"space\.(rewards|env|algorithm\.path)", name) for name in sweep)
    return sweep | {_CODE: None if is_searched else trial.get(_CODE)}


def is_former(stored: Record) -> bool:
    return _CODE in stored


def completed(stored: Record, in_config: Record, now: Record, run: Path) -> Record:
    """A record of format 1, with what it lacks.

    Settings come from the run's config.yaml, and so do secrets, which had no hash. Inputs that left
    no trace are taken to be as they are `now`.
    """
    found = in_config | now
    with suppress(OSError):
        found["data.eval"] = "sha256:" + (run / "held_out.sha256").read_text(encoding="utf-8")
    hidden = {name for name, value in stored.items() if is_only_hidden(value)}
    return found | {name: value for name, value in stored.items() if name not in {_CODE, *hidden}}


def weights(stored: Record, now: Record, folders: dict[str, Path]) -> Record:
    """Format 1 hashed the first and last 16 MiB of each file. If that fits, today's holds."""
    if not is_former(stored):
        return stored
    return stored | {
        name: now[name]
        for name, path in folders.items()
        if name in now and stored.get(name) in (str(path), "sha256:" + _ends_hash(path))
    }


def _ends_hash(path: Path) -> str:
    folders, digest = [path, *(path / name for name in SUBFOLDERS)], hashlib.sha256()
    files = sorted(file for folder in folders for file in folder.glob("*.safetensors"))
    for file in [path] if path.is_file() else files:
        with file.open("rb") as content:
            digest.update(content.read(2**24))
            content.seek(max(file.stat().st_size - 2**24, content.tell()))
            digest.update(content.read())
    return digest.hexdigest()


def has_same_code(
    stored: Record, config: Any, files_of: Callable[[str], tuple[Iterable[Path], list[Path]]]
) -> bool:
    """Whether the hash of format 1 fits the config's code, in any of the forms that it had.

    For a path, `files_of` gives the files that it imports, and all the modules beside it.
    """

    def files(path: str, all_beside: bool) -> list[Path]:
        imported, beside = files_of(path)
        if all_beside or not beside:
            return beside or list(imported)
        folder = Path(expand(path).rpartition(":")[0]).parent
        tops = {file.relative_to(folder).parts[0] for file in imported if file in beside}
        return [file for file in beside if file.relative_to(folder).parts[0] in tops]

    def hashed(rewards: list[Any], all_beside: bool, shown: Callable[[str], str]) -> str:
        parts: list[Path | bytes] = []
        for part in (*rewards, config.algorithm):
            parts += [shown(part.url).encode()] if hasattr(part, "url") else []
            parts += files(part.path, all_beside) if hasattr(part, "path") else []
        for path in config.env.code_paths if config.env else ():
            parts += files(path, all_beside) if ".py:" in path else []
        return fingerprint(parts)

    summed = [reward for reward in config.rewards if not reward.eval_only]
    rewards = config.rewards, summed, summed if config.online else []
    urls: list[Callable[[str], str]] = [str, _shown_url, partial(sealed, ".url")]
    forms = product(rewards, (False, True), urls)
    return stored[_CODE] is None or any(stored[_CODE] == hashed(*form) for form in forms)


def _shown_url(url: str) -> str:
    """Format 1 left a key in a URL's path as it was."""
    for secret in announced_secrets(url):
        url = url.replace(secret, HIDDEN)
    return url


def has_same_best(best: Path, config: Any, metric: str, sign: int, held_out: Any) -> bool:
    """Format 1 knew the held-out rows only by a hash in best.json, of exactly this text."""
    parts: list[object] = [metric, sign]
    sets = [rows for prefix, rows in held_out.by_prefix().items() if metric.startswith(prefix)]
    for rows in sets[-1:]:
        parts += [prompt.ids for prompt in rows.prompts]
        parts += [tokens.ids for example in rows.examples for tokens in example.sequences]
        if rows.prompts:
            parts += [config.eval.temperature, config.eval.samples_per_prompt]
            parts += [config.rollout.max_new_tokens]
    parts += [(reward.id, reward.weight) for reward in config.rewards if not reward.eval_only]
    basis = fingerprint([ascii(parts).encode()])
    with suppress(OSError, ValueError, KeyError):
        return bool(json.loads((best / "best.json").read_bytes())["basis"] == basis)
    return True


def sweep_held_out(held_out: Any) -> str:
    """A sweep of format 1 knew them by the hash of exactly this text."""
    prompts = ", ".join(
        f"Prompt(content={prompt.content!a}, ids={prompt.ids}, columns={prompt.columns!a}, "
        f"continued={prompt.continued})"
        for prompt in held_out.prompts
    )
    examples = ", ".join(
        f"Lesson(number={example.number}, sequences=["
        + ", ".join(f"Tokens(ids={s.ids}, spans={s.spans}, trunk=None)" for s in example.sequences)
        + f"], reward={example.reward})"
        for example in held_out.examples
    )
    named = (f"{name}: {sweep_held_out(rows)}" for name, rows in held_out.named.items())
    texts = f"HeldOut(prompts=[{prompts}], lessons=[{examples}])", *sorted(named)
    return fingerprint([text.encode() for text in texts])


def tensors(stored: dict[str, T], own_name: Callable[[str], str]) -> dict[str, T]:
    """A checkpoint of a multimodal model may have the names of its text-only class."""
    parts = ((key.rpartition("/"), tensor) for key, tensor in stored.items())
    return {f"{kind}/{own_name(name)}": tensor for (kind, _, name), tensor in parts}


def trained_tokens(counters: dict[str, Any], stored: dict[str, T], added: range) -> list[int]:
    """The ids of a checkpoint's embedding rows. Unless it lists them, they are the added tokens."""
    return counters.get("tokens", list(added) if "weights/tokens/added.inputs" in stored else [])
