"""The state of a sweep's trials."""

import json
import threading
from collections import deque
from typing import Any

from ray_rlhf.config.settings import Config
from ray_rlhf.config.syntax import flatten
from ray_rlhf.data.tokenized import HeldOut
from ray_rlhf.errors import InputError
from ray_rlhf.fingerprint import fingerprint
from ray_rlhf.records import EvalScores, Metrics, StepResult
from ray_rlhf.reporting.redaction import has_secrets
from ray_rlhf.runs.identity import Identity, differences
from ray_rlhf.sweeps.folder import SweepFolder
from ray_rlhf.sweeps.leaderboard import Leaderboard
from ray_rlhf.sweeps.objective import Objective
from ray_rlhf.sweeps.settings import Sweep
from ray_rlhf.sweeps.trial import Trial, any_trained
from ray_rlhf.training.plan import Plan


class TrialRegistry:
    """Hands out trials, asks the scheduler about their results, and saves every change.

    Any thread may call it.
    """

    def __init__(self, sweep: Sweep, objective: Objective, folder: SweepFolder, plan: Plan) -> None:
        """`plan` must be for the same point of the space each time that the sweep starts."""
        self.sweep = sweep
        self.objective = objective
        self.folder = folder
        self.seed = plan.config.eval_seed
        identity = Identity(plan.config, plan.data.train.digest, scored=True)
        own = _shared_by_trials(sweep, objective, plan)
        self.basis = identity.values | own
        stored, self.trials = folder.read()
        secret = _secret_ranges(stored) | _secret_ranges(own)
        self.private = bool(secret) or has_secrets(plan.config.model_dump())
        changes = [
            f"{name} has changed" if (name := change.split()[0]) in secret else change
            for change in differences(stored, self.basis, [*identity.given, *own])
        ]
        if changes and not any_trained(self.trials):
            self.trials.clear()
        elif changes and plan.config.train.resume != "force":
            raise InputError(
                f"cannot resume the sweep in {folder.uri}, as {'; '.join(changes[:5])}. "
                "Undo that, choose another output_dir, or add train.resume=force"
            )
        self.resumed = len(self.trials)
        self.waiting = deque(one for one in self.trials if one.status in ("running", "failed"))
        self.leaderboard = Leaderboard(objective, list(sweep.settings.space), self.trials)
        self.lock = threading.RLock()

    @property
    def remaining(self) -> int:
        """The number of trials that no runner has taken."""
        return len(self.waiting) + max(self.sweep.settings.count - len(self.trials), 0)

    def next_trial(self) -> Trial | None:
        from ray_rlhf.sweeps.search import suggest

        with self.lock:
            if self.remaining and not self.waiting:
                values = suggest(self.sweep.settings, self.objective, self.trials, self.seed)
                self.trials.append(Trial(len(self.trials) + 1, values))
                self.waiting.append(self.trials[-1])
                self.write()
            return self.waiting.popleft() if self.waiting else None

    def start(self, trial: Trial, plan: Plan) -> None:
        """Record what a resolved plan makes of `auto`, and what it is evaluated on."""
        held_out = f"{_held_out_fingerprint(plan.data.held_out)}, seed {plan.config.eval_seed}"
        with self.lock:
            trial.details.auto = _auto_values(self.sweep.config(trial.values), plan.config)
            if held_out != trial.details.held_out:
                trial.details.held_out, trial.details.scores = held_out, {}

    def record(self, trial: Trial, step: int, metrics: Metrics, scores: EvalScores) -> None:
        """Record an evaluation, replacing any of the same step. Step 0's is the baseline."""
        reading = self.objective.read(step, metrics)
        with self.lock:
            if self.objective.metric in scores:
                trial.details.scores[step] = scores[self.objective.metric]
            if step:
                trial.readings = [*(one for one in trial.readings if one.step < step), reading]
            elif reading.value is not None:
                trial.details.baseline = reading

    def report(self, trial: Trial, result: StepResult, config: Config) -> None:
        """Record and save an evaluation, and perhaps set `trial.stop_at`."""
        from ray_rlhf.sweeps.search import should_stop

        settings = self.sweep.settings
        first = config.eval.every if settings.min_steps == "auto" else settings.min_steps
        with self.lock:
            self.record(trial, result.step, result.metrics, result.eval_scores)
            can_stop = trial.stop_at is None and result.step not in (0, config.train.steps)
            if can_stop and should_stop(settings, self.objective, self.trials, trial, first):
                trial.stop_at = result.step
            self.write()

    def write(self) -> None:
        with self.lock:
            ranked = self.objective.ranked(self.trials)
            best = self.sweep.config(ranked[0].values) if ranked else None
            table = self.leaderboard.spreadsheet()
            self.folder.write(self.basis, self.objective, self.trials, table, best, self.private)


def _auto_values(asked: Config, resolved: Config) -> dict[str, Any]:
    chosen = flatten(resolved.model_dump(mode="json"))
    off_policy = resolved.rollout.max_staleness or resolved.sampler_rounds_differently
    chosen["algorithm.importance"] = "truncate" if off_policy else "none"  # the learner's choice
    given = flatten(asked.model_dump(mode="json"))
    return {dotted: chosen.get(dotted) for dotted, value in given.items() if value == "auto"}


def _secret_ranges(basis: dict[str, Any]) -> set[str]:
    """The names of the space's ranges that have a secret among their choices."""
    return {
        name
        for name, span in basis.items()
        if name.startswith("space.")
        for value in json.loads(span).get("choice", ())
        if has_secrets({name.removeprefix("space."): value})
    }


def _shared_by_trials(sweep: Sweep, objective: Objective, plan: Plan) -> dict[str, Any]:
    """Settings that one run may change on resuming, but that trials must share to be compared."""
    config = plan.config
    space = {
        key: span.model_dump_json(exclude_none=True) for key, span in sweep.settings.space.items()
    }
    return flatten({"space": space, "eval": config.eval.model_dump()}) | {
        "metric": objective.metric,
        "mode": "max" if objective.sign > 0 else "min",
        "train.steps": config.train.steps,
        "train.epochs": config.train.epochs,
        "data.eval": f"sha256:{_held_out_fingerprint(plan.data.held_out)}",
    }


def _held_out_fingerprint(held_out: HeldOut) -> str:
    """Stored sweeps hold the hash of exactly this text, so its wording is part of their format."""
    prompts = ", ".join(
        f"Prompt(content={one.content!a}, ids={one.ids}, columns={one.columns!a}, "
        f"continued={one.continued})"
        for one in held_out.prompts
    )
    examples = ", ".join(
        f"Lesson(number={one.number}, sequences=["
        + ", ".join(f"Tokens(ids={s.ids}, spans={s.spans}, trunk=None)" for s in one.sequences)
        + f"], reward={one.reward})"
        for one in held_out.examples
    )
    named = (f"{name}: {_held_out_fingerprint(rows)}" for name, rows in held_out.named.items())
    texts = f"HeldOut(prompts=[{prompts}], lessons=[{examples}])", *sorted(named)
    return fingerprint([text.encode() for text in texts])
