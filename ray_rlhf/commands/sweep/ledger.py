"""A sweep's trials: handing them out, judging them, and storing every change."""

import hashlib
import threading
from collections import deque
from typing import Any

from ray_rlhf.config.goal import Goal
from ray_rlhf.config.identity import Identity, differences, flat
from ray_rlhf.config.settings import Config
from ray_rlhf.config.sweeps import Sweep
from ray_rlhf.errors import InputError
from ray_rlhf.records import Reading, Trial
from ray_rlhf.reporting.standings import Standings
from ray_rlhf.store.sweeps import SweepFolder
from ray_rlhf.training.plan import Plan


class Ledger:
    def __init__(self, sweep: Sweep, goal: Goal, folder: SweepFolder, plan: Plan) -> None:
        """`plan` is of the same point of the space at each start of the sweep."""
        self.sweep, self.goal, self.folder, self.seed = sweep, goal, folder, plan.config.eval_seed
        identity = Identity(plan.config, plan.data.train.digest, scored=True)
        own = _beyond_identity(sweep, goal, plan)
        self.basis = identity.values | own
        stored, self.trials = folder.read()
        changes = differences(stored, self.basis, [*identity.given, *own])
        if changes and all(trial.status == "failed" or not trial.steps for trial in self.trials):
            self.trials.clear()
        elif changes:
            raise InputError(
                f"cannot resume the sweep in {folder.place}, as {'; '.join(changes[:5])}. "
                "Undo that, or choose another output_dir"
            )
        self.resumed = len(self.trials)
        self.waiting = deque(one for one in self.trials if one.status in ("running", "failed"))
        self.standings = Standings(goal, list(sweep.settings.space), self.trials)
        self.busy = threading.RLock()

    @property
    def left(self) -> int:
        """How many trials no lane has taken."""
        return len(self.waiting) + max(self.sweep.settings.count - len(self.trials), 0)

    def take(self) -> Trial | None:
        from ray_rlhf.cluster.tuning import suggest

        with self.busy:
            if self.left and not self.waiting:
                values = suggest(self.sweep.settings, self.goal, self.trials, self.seed)
                self.trials.append(Trial(len(self.trials) + 1, values))
                self.waiting.append(self.trials[-1])
                self.write()
            return self.waiting.popleft() if self.waiting else None

    def judge(self, trial: Trial, reading: Reading, config: Config) -> None:
        """A step that is done again after a death has its reading replaced."""
        from ray_rlhf.cluster.tuning import lags

        settings = self.sweep.settings
        first = config.eval.every if settings.min_steps == "auto" else settings.min_steps
        with self.busy:
            trial.readings = [*(one for one in trial.readings if one.step < reading.step), reading]
            open_to_it = trial.stop_at is None and reading.step != config.train.steps
            if open_to_it and lags(settings, self.goal, self.trials, trial, first):
                trial.stop_at = reading.step
            self.write()

    def write(self) -> None:
        with self.busy:
            ranked = self.goal.ranked(self.trials)
            best = self.sweep.config(ranked[0].values) if ranked else None
            self.folder.write(
                self.basis, self.goal, self.trials, self.standings.spreadsheet(), best
            )


def _beyond_identity(sweep: Sweep, goal: Goal, plan: Plan) -> dict[str, Any]:
    """What one run may change on resuming, but trials must share to be compared."""
    config = plan.config
    space = {
        key: span.model_dump_json(exclude_none=True) for key, span in sweep.settings.space.items()
    }
    return flat({"space": space, "eval": config.eval.model_dump()}) | {
        "metric": goal.metric,
        "mode": "max" if goal.sign > 0 else "min",
        "train.steps": config.train.steps,
        "train.epochs": config.train.epochs,
        "data.eval": f"sha256:{hashlib.sha256(ascii(plan.data.held_out).encode()).hexdigest()}",
    }
