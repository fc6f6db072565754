"""Telling a report's runs apart, and finding the prompts that they have all answered."""

import json
from collections import Counter
from itertools import chain, zip_longest
from typing import Any

from ray_rlhf.core.records import LoggedSample
from ray_rlhf.reporting.history import History
from ray_rlhf.reporting.plots import COLOURS, GREY, Line

Settings = dict[str, Any]
_TELLING = ("algorithm.name", "model.name", "lora.", "model.", "train.learning_rate", "algorithm.")
_UNTELLING = ("output_dir", "tracking.", "train.resume")
_MOST_SETTINGS, _VALUE_CHARACTERS, _MOST_PROMPTS = 4, 24, 16


def lines_of(runs: list[History], sweeps: list[dict[str, Settings]]) -> list[Line]:
    """Each run, named by the settings in which it differs. Only the first few have colours.

    Each sweep has its trials' searched settings by their runs' names, the foremost first.
    """
    by_name = {run.name: run for run in runs}
    others = {run.name: run.settings for run in runs if not any(run.name in x for x in sweeps)}
    labels = _labels(others, _MOST_SETTINGS)
    for trials in sweeps:
        for name, label in _labels(trials, None).items():
            folder = "" if others or sweeps[1:] else name.rpartition("/")[0] + "/"
            labels[name] = label.removeprefix(folder)
    ranked = [name for name in chain(others, *zip_longest(*sweeps)) if name in by_name]
    # Colours go by name, so that they stay when these runs change places among themselves.
    colours = dict(zip(sorted(ranked[: len(COLOURS)]), COLOURS, strict=False))
    return [Line(by_name[name], labels[name], colours.get(name, GREY)) for name in ranked]


def _labels(runs: dict[str, Settings], most: int | None) -> dict[str, str]:
    keys = _differing(list(runs.values()))
    more, keys = " …" if most and keys[most:] else "", keys[:most]
    ends = Counter(key.rpartition(".")[2] for key in keys)
    short = {
        key: key if ends[end := key.rpartition(".")[2]] > 1 or end in ("name", "path") else end
        for key in keys
    }
    labels = {}
    for name, own in runs.items():
        parts = (f" {short[key]}={_short(own[key])}" for key in keys if key in own)
        labels[name] = f"{name}{''.join(parts)}{more}"
    return labels


def _differing(runs: list[Settings]) -> list[str]:
    """The most telling first. A setting that some runs lack follows from another, and is last."""

    def order(key: str) -> tuple[bool, int]:
        places = (place for place, start in enumerate(_TELLING) if key.startswith(start))
        return any(key not in run for run in runs), next(places, len(_TELLING))

    keys = dict.fromkeys(key for run in runs for key in run if not key.startswith(_UNTELLING))
    return sorted((k for k in keys if any(run.get(k) != runs[0].get(k) for run in runs)), key=order)


def _short(value: Any) -> str:
    """A long value keeps its end, as that is where paths differ."""
    if isinstance(value, float):
        return f"{value:.3g}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _VALUE_CHARACTERS else f"…{text[1 - _VALUE_CHARACTERS :]}"


def answers_by_prompt(lists: list[list[LoggedSample]]) -> list[list[LoggedSample | None]]:
    """For each prompt that is in two lists or more, each list's first sample of it."""
    found: dict[str, list[LoggedSample | None]] = {}
    has_columns = all(sample.columns for samples in lists for sample in samples)  # older runs don't
    for number, samples in enumerate(lists):
        for sample in samples:
            key = repr((sample.prompt, sample.images, sample.gold, has_columns and sample.columns))
            row = found.setdefault(key, [None] * len(lists))
            row[number] = row[number] or sample
    return [row for row in found.values() if len(row) - row.count(None) > 1][:_MOST_PROMPTS]
