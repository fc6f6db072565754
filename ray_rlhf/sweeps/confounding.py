"""Which settings changed together, so that the trials cannot tell their effects apart."""

from typing import Any

import numpy as np

_EXPLAINED = 0.8  # of one setting's variance by another: the usual variance inflation factor of 5


def confounded(columns: dict[str, list[Any]]) -> list[list[str]]:
    """Groups of settings in which every two are confounded. A column has each trial's value."""
    varied = [name for name, values in columns.items() if len(set(_levels(values))) > 1]
    groups: list[list[str]] = []
    for at, name in enumerate(varied):
        partners = [other for other in varied[:at] if _together(columns[other], columns[name])]
        joined = [group for group in groups if set(group) <= set(partners)]
        groups += [[other, name] for other in partners if not any(other in g for g in joined)]
        for group in joined:
            group.append(name)
    return groups


def _together(one: list[Any], other: list[Any]) -> bool:
    """They always come in the same pairs, or one of them predicts the other."""
    if _levels(one) == _levels(other) and len(set(_levels(one))) < len(one):
        return True
    first, second = _regressors(one), _regressors(other)
    return round(max(_explained(first, second), _explained(second, first)), 6) >= _EXPLAINED


def _levels(values: list[Any]) -> list[int]:
    return [values.index(value) for value in values]


def _regressors(values: list[Any]) -> np.ndarray:
    """Numbers count by their rank, with -1 ("all") last. Any other value has its own column."""
    if all(type(value) in (int, float) for value in values):
        numbers = np.array([np.inf if value == -1 else value for value in values], float)
        columns = np.unique(numbers, return_inverse=True)[1][:, None].astype(float)
    else:
        levels = np.array(_levels(values))
        columns = (levels[:, None] == np.unique(levels)).astype(float)
    return columns - columns.mean(0)


def _explained(target: np.ndarray, by: np.ndarray) -> float:
    fitted = by @ np.linalg.lstsq(by, target, rcond=1e-9)[0]
    return float((fitted**2).sum() / (target**2).sum())
