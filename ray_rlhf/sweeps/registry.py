"""The state of a sweep's trials."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from ray_rlhf.config.fields import flatten
from ray_rlhf.config.secrets import has_secrets
from ray_rlhf.config.settings import Config
from ray_rlhf.config.syntax import Raw
from ray_rlhf.core.records import EvalScores, Metrics, StepResult
from ray_rlhf.planning.plan import Plan
from ray_rlhf.store.files import stored_config
from ray_rlhf.store.revision import Commits
from ray_rlhf.store.user_code import value_fingerprint
from ray_rlhf.sweeps.folder import SweepFolder
from ray_rlhf.sweeps.leaderboard import Leaderboard
from ray_rlhf.sweeps.objective import Objective
from ray_rlhf.sweeps.planner import Planned
from ray_rlhf.sweeps.record import check_can_resume, secret_ranges, sweep_changes, sweep_record
from ray_rlhf.sweeps.settings import Sweep
from ray_rlhf.sweeps.trial import Trial, any_trained


class TrialRegistry:
    """Hands out trials, asks the scheduler about their results, and saves every change.

    Any thread may call it.
    """

    def __init__(
        self,
        sweep: Sweep,
        objective: Objective,
        folder: SweepFolder,
        planned: list[Planned],
        commits: Commits,
    ) -> None:
        """`planned` must be for the same points of the space each time that the sweep starts."""
        self.sweep = sweep
        self.objective = objective
        self.folder = folder
        self.commits = commits
        config = planned[0].plan.config
        self.seed = config.eval_seed
        self.basis = sweep_record(sweep, objective, planned)
        _, self.trials = folder.read()
        self.private = bool(secret_ranges(self.basis)) or has_secrets(config.model_dump())
        if found := sweep_changes(folder, sweep, objective, planned):
            if any_trained(self.trials):
                check_can_resume(folder, objective, config, found)
                for trial in self.trials:
                    trial.details.predates_change = True
            else:
                self.trials.clear()
        self.resumed = len(self.trials)
        self.waiting = deque(
            trial for trial in self.trials if trial.status in ("running", "failed")
        )
        self.leaderboard = Leaderboard.of(objective, self.trials, sweep.settings.space)
        self.lock = threading.RLock()

    @property
    def remaining(self) -> int:
        """The number of trials that no runner has taken."""
        return len(self.waiting) + self.sweep.settings.to_come([t.values for t in self.trials])

    def next_trial(
        self, fits: Callable[[Trial], bool] = lambda trial: True, most_waiting: int = 1
    ) -> Trial | None:
        """The first that `fits`. New ones are proposed until `most_waiting` do not."""
        from ray_rlhf.sweeps.search import suggest

        with self.lock:
            while not (trial := next(filter(fits, self.waiting), None)):
                if len(self.waiting) >= min(most_waiting, self.remaining):
                    return None
                values = suggest(self.sweep.settings, self.objective, self.trials, self.seed)
                self.trials.append(Trial(len(self.trials) + 1, values))
                self.waiting.append(self.trials[-1])
                self.write()
            self.waiting.remove(trial)
            return trial

    def start(self, trial: Trial, plan: Plan) -> None:
        """Record what a resolved plan makes of `auto`, and what it is evaluated on."""
        held_out = f"{value_fingerprint(_held_out_ids(plan))}, seed {plan.config.eval_seed}"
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
                trial.readings = [
                    *(earlier for earlier in trial.readings if earlier.step < step),
                    reading,
                ]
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
            best = self._settings_of(ranked[0]) if ranked else None
            table = self.leaderboard.spreadsheet()
            shared = self.basis, self.commits, self.objective
            self.folder.write(*shared, self.trials, table, best, self.private)

    def _settings_of(self, trial: Trial) -> Raw:
        """For another run. The sweep's `train.resume` is not for that one."""
        stored = trial.details.predates_change and stored_config(self.folder.trial_uri(trial))
        settings = stored or self.sweep.config(trial.values).model_dump()
        settings.pop("output_dir", None)
        settings["train"]["resume"] = True
        return settings


def _auto_values(asked: Config, resolved: Config) -> dict[str, Any]:
    chosen = flatten(resolved.model_dump(mode="json"))
    off_policy = resolved.rollout.max_staleness or resolved.sampler_rounds_differently
    chosen["algorithm.importance"] = "truncate" if off_policy else "none"  # the learner's choice
    given = flatten(asked.model_dump(mode="json"))
    return {dotted: chosen.get(dotted) for dotted, value in given.items() if value == "auto"}


def _held_out_ids(plan: Plan) -> dict[str, object]:
    return {
        prefix: (
            [prompt.ids for prompt in rows.prompts],
            [example.sequences[0].ids for example in rows.examples],
        )
        for prefix, rows in plan.data.held_out.by_prefix().items()
    }
