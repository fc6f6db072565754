"""Ray Tune's searchers and ASHA, as functions of the trials so far.

Each call replays the trials to a new searcher or scheduler. So a sweep resumes from plain JSON,
where Tune's `Tuner` would load pickles.
"""

from collections.abc import Iterator
from itertools import chain, product
from types import SimpleNamespace
from typing import Any

import numpy as np
import optuna
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from ray_rlhf.sweeps.design import Values, balanced
from ray_rlhf.sweeps.noise import TrialReading, p_value
from ray_rlhf.sweeps.objective import Objective
from ray_rlhf.sweeps.settings import SweepSettings
from ray_rlhf.sweeps.space import Range
from ray_rlhf.sweeps.trial import Trial

RANDOM_AT_FIRST = 5  # Optuna's default of 10 would be most of a sweep on few GPUs
_STOP_LEVEL = 0.005  # the chance that noise alone stops a trial at one rung
_REPEATS = 8  # after this many repeats of earlier points, take a balanced draw


def suggest(
    settings: SweepSettings, objective: Objective, trials: list[Trial], seed: int
) -> Values:
    """A point that no trial has had. The caller makes sure that one exists."""
    space, random = settings.space, np.random.default_rng((seed, len(trials)))
    tried = [trial.values for trial in trials]
    inside = [trial for trial in trials if settings.holds(trial.values)]
    to_come = settings.to_come(tried)
    if settings.search == "optuna":
        to_come = min(to_come, RANDOM_AT_FIRST - len(inside))
    total = len(inside) + max(to_come, 1)
    points: Iterator[Values] = balanced(space, [trial.values for trial in inside], total, random)
    if settings.search == "grid":
        grid = product(*(span.values or () for span in space.values()))
        points = (dict(zip(space, point, strict=True)) for point in grid)
    if settings.search == "optuna" and len(inside) >= RANDOM_AT_FIRST and objective.ranked(inside):
        points = chain(_by_optuna(space, objective, inside, random), points)
    return next(point for point in points if point not in tried)


def should_stop(
    settings: SweepSettings, objective: Objective, trials: list[Trial], own: Trial, first: int
) -> bool:
    """Whether to stop a trial at its last reading.

    ASHA, with its first rung at step `first`, must rank it too low, and it must be behind another
    trial at that step by more than noise.
    """
    if settings.scheduler != "asha" or own.last.step < first:
        return False
    if objective.score(own.last) is None:
        return True
    rungs = dict(grace_period=first, max_t=own.last.step + 1, stop_last_trials=False)
    asha = ASHAScheduler(
        "step", "score", "max", reduction_factor=settings.reduction_factor, **rungs
    )
    # A trial that cannot win does not count in the rungs.
    others = [
        one
        for one in trials
        if one is not own and one.status != "failed" and objective.score(one.last) is not None
    ]
    for trial in [*others, own]:
        asha.on_trial_add(None, handle := SimpleNamespace(trial_id=trial.name))
        for reading in trial.readings:
            if reading.step <= own.last.step and (score := objective.score(reading)) is not None:
                action = asha.on_trial_result(None, handle, {"step": reading.step, "score": score})
    return action == asha.STOP and _is_behind(objective, own, others)


def _is_behind(objective: Objective, own: Trial, others: list[Trial]) -> bool:
    """Without a measure of the noise, any lead counts."""
    rivals = [
        TrialReading(other, reading)
        for other in others
        for reading in other.readings
        if reading.step == own.last.step and objective.score(reading) is not None
    ]
    chances = (p_value(rival, TrialReading(own, own.last), objective.sign) for rival in rivals)
    return any(p is None or p < _STOP_LEVEL / len(rivals) for p in chances)


def _by_optuna(
    space: dict[str, Range], objective: Objective, trials: list[Trial], random: np.random.Generator
) -> Iterator[Values]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(
        seed=int(random.integers(2**32)), n_startup_trials=RANDOM_AT_FIRST
    )
    domains = {f"axis {at}": _domain(span) for at, span in enumerate(space.values())}
    search = OptunaSearch(
        OptunaSearch.convert_search_space(domains), "score", "max", sampler=sampler
    )
    for trial in trials:
        point = [
            span.choice.index(trial.values[dotted]) if span.choice else trial.values[dotted]
            for dotted, span in space.items()
        ]
        # Optuna ranks pruned trials below the rest: by how far they got, and then by score.
        scores = [score for score in map(objective.score, trial.readings) if score is not None]
        # A running trial counts with its latest score. Until it has one it is pruned, which steers
        # the next proposals away from it.
        complete = (
            trial.status in ("finished", "running") and objective.score(trial.last) is not None
        )
        search.add_evaluated_point(
            dict(zip(domains, point, strict=True)),
            scores[-1] if complete else None,
            pruned=not complete,
            intermediate_values=scores if trial.status == "stopped" else None,
        )
    for attempt in range(_REPEATS):
        found = search.suggest(str(attempt))
        yield _values(space, [found[axis] for axis in domains])


def _domain(span: Range) -> Any:
    """A choice is searched by its index, because the value may itself be a list."""
    if span.choice:
        return tune.choice(list(range(len(span.choice))))
    ((kind, ends),) = span.model_dump(exclude_none=True).items()
    return getattr(tune, kind)(*ends)


def _values(space: dict[str, Range], drawn: list[Any]) -> Values:
    return {
        dotted: span.choice[value] if span.choice else np.asarray(value).item()
        for (dotted, span), value in zip(space.items(), drawn, strict=True)
    }
