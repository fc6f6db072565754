"""All that the stored runs and sweeps of earlier releases need, applied once on opening.

No file is rewritten, so a finished run may be read-only. Settings here are by dotted name.
"""

import re
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from itertools import product
from typing import Any, TypeVar

import yaml

from ray_rlhf.redaction import is_only_hidden, without_secrets

T = TypeVar("T")

STAGE_FORMAT = 2
# How a run behaved before each of these was a setting.
_BEFORE_THE_SETTING = {"data.max_dropped": 1.0}
# The defaults of format 1 that have changed. A stage's record leaves defaults out.
_FORMER_DEFAULTS = {
    "data.max_prompt_tokens": 1024,
    "data.max_response_tokens": 1024,
    "data.truncate": "left",
    "rollout.max_new_tokens": 256,
}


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


def sweep_basis(stored: dict[str, Any]) -> dict[str, Any]:
    return {"eval.samples_per_prompt": 1} | settings(stored) if stored else stored


def stage_inputs(record: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """A finished stage's inputs, to compare with those that it has `now`."""
    inputs = dict(record.get("inputs", {}))
    if record.get("format") == 1:
        inputs = {name: was for name, was in _FORMER_DEFAULTS.items() if name in now} | inputs
        if inputs.get("model.quantize_experts") is True:
            del inputs["model.quantize_experts"]
    return inputs


def former_code_fingerprints(
    fingerprint: Callable[[bool, bool, Callable[[str], str]], T],
) -> Iterator[T]:
    """Format 1 might count the rewards that only evaluate, and every module beside the code.

    `fingerprint` is told whether to count each, and whether a URL counts with its secrets.
    """
    url_forms: list[Callable[[str], str]] = [str, partial(without_secrets, ".url")]
    return (fingerprint(*form) for form in product((False, True), (False, True), url_forms))


def unhidden(stored: dict[str, Any], in_config: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Format 1 stored no hash of what looked secret, but the run's config.yaml has the value."""
    hidden = [name for name, value in stored.items() if is_only_hidden(value)]
    known = in_config() if hidden else {}
    return stored | {name: known[name] for name in hidden if name in known}


def tensors(stored: dict[str, T], own_name: Callable[[str], str]) -> dict[str, T]:
    """A checkpoint of a multimodal model may have the names of its text-only class."""
    parts = ((key.rpartition("/"), tensor) for key, tensor in stored.items())
    return {f"{kind}/{own_name(name)}": tensor for (kind, _, name), tensor in parts}


def trained_tokens(counters: dict[str, Any], stored: dict[str, T], added: range) -> list[int]:
    """The ids of a checkpoint's embedding rows. Unless it lists them, they are the added tokens."""
    return counters.get("tokens", list(added) if "weights/tokens/added.inputs" in stored else [])
