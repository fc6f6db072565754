"""The state of a sweep's trials."""

import threading
from collections import deque
from typing import Any

from ray_rlhf.config.settings import Config
from ray_rlhf.config.syntax import flatten
from ray_rlhf.data.tokenized import HeldOut
from ray_rlhf.errors import InputError
from ray_rlhf.fingerprint import fingerprint
from ray_rlhf.runs.identity import Identity, differences
from ray_rlhf.sweeps.folder import SweepFolder
from ray_rlhf.sweeps.leaderboard import Leaderboard
from ray_rlhf.sweeps.objective import Objective
from ray_rlhf.sweeps.settings import Sweep
from ray_rlhf.sweeps.trial import Reading, Trial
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
        changes = differences(stored, self.basis, [*identity.given, *own])
        if changes and all(trial.status == "failed" or not trial.steps for trial in self.trials):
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

    def report(self, trial: Trial, reading: Reading, config: Config) -> None:
        """Record an evaluation, replacing any of the same step, and perhaps set `trial.stop_at`."""
        from ray_rlhf.sweeps.search import should_stop

        settings = self.sweep.settings
        first = config.eval.every if settings.min_steps == "auto" else settings.min_steps
        with self.lock:
            trial.readings = [*(one for one in trial.readings if one.step < reading.step), reading]
            can_stop = trial.stop_at is None and reading.step != config.train.steps
            if can_stop and should_stop(settings, self.objective, self.trials, trial, first):
                trial.stop_at = reading.step
            self.write()

    def write(self) -> None:
        with self.lock:
            ranked = self.objective.ranked(self.trials)
            best = self.sweep.config(ranked[0].values) if ranked else None
            self.folder.write(
                self.basis, self.objective, self.trials, self.leaderboard.spreadsheet(), best
            )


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
    return fingerprint([f"HeldOut(prompts=[{prompts}], lessons=[{examples}])".encode()])
