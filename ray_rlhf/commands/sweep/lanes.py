"""Running trials. A lane is one set of warm workers, which takes one trial after another."""

import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace

from ray_rlhf.cluster import Host
from ray_rlhf.commands.resuming import Beginning, beginning
from ray_rlhf.commands.stopping import Stop
from ray_rlhf.commands.supervising import supervised
from ray_rlhf.commands.sweep.ledger import Ledger
from ray_rlhf.commands.sweep.planner import Planner
from ray_rlhf.commands.watching import watched
from ray_rlhf.errors import Crowded, RunError
from ray_rlhf.records import Trial
from ray_rlhf.reporting.standings import settings_of
from ray_rlhf.store.folder import RunFolder


def run_lanes(
    hosts: list[Host], planner: Planner, ledger: Ledger, say: Callable[..., None]
) -> None:
    stop = Stop()
    first, *others = [_Lane(host, planner, ledger, stop, say) for host in hosts]
    with stop.listening(), ThreadPoolExecutor(len(hosts)) as threads:
        try:
            running = [threads.submit(lane.work) for lane in others]
            crowded = [first.work(), *(lane.result() for lane in running)]
        finally:
            stop.abandoned = True
    if stop.asked:
        raise KeyboardInterrupt
    if ledger.left:
        raise next(filter(None, crowded))


@dataclass(frozen=True)
class _Lane:
    host: Host
    planner: Planner
    ledger: Ledger
    stop: Stop
    say: Callable[..., None]

    def work(self) -> Crowded | None:
        """One that finds no room leaves its trial to the others."""
        try:
            while self.stop.order() == "go" and (trial := self.ledger.take()):
                self._attempt(trial)
        except Crowded as error:
            return error
        except KeyboardInterrupt:
            if not self.stop.asked or self.stop.abandoned:
                raise
        self.host.release()
        return None

    def _attempt(self, trial: Trial) -> None:
        def say(line: str) -> None:
            self.say(f"trial {trial.name}: {line}")

        trial.status, trial.cause = "running", ""
        say(settings_of(trial))
        try:
            self._train(trial, say)
            if trial.last.value is None:
                raise RunError(f"its {self.ledger.goal.metric} is missing, or not finite")
            trial.status = "stopped" if trial.stop_at else "finished"
        except Crowded:
            self.ledger.waiting.append(trial)
            raise
        except Exception as error:  # running out of memory takes many forms
            told = str(error) if isinstance(error, RunError) else traceback.format_exc().rstrip()
            trial.status, trial.cause = "failed", told
        finally:
            self.ledger.write()
        say(self.ledger.standings.outcome(trial))

    def _train(self, trial: Trial, say: Callable[[str], None]) -> None:
        plan, held_out_hash, _ = self.planner.plan(trial.values)
        folder = RunFolder(self.ledger.folder.trial_place(trial))
        plan = replace(plan, config=plan.config.model_copy(update={"output_dir": folder.place}))
        goal, evaluates = self.ledger.goal, bool(plan.data.held_out.prompts)
        if goal.metric == "kl/mean" or (goal.max_kl is not None and not evaluates):
            plan = replace(plan, measures_kl=True)
        trial.trainable = plan.trainable_size

        def enough(step: int) -> bool:
            return trial.stop_at is not None and step >= trial.stop_at

        with folder.held(say):
            folder.check(plan.config)
            if folder.finished and trial.readings:  # only its record was not written
                return
            new = trial.number > self.ledger.resumed and not trial.steps
            start = Beginning(plan) if new else beginning(plan, folder, outdated=False)
            plan, saved = self.host.resolve(start.plan, self.stop.order), start.checkpoint
            config, trial.steps = plan.config, saved.snapshot.step if saved else 0
            folder.start(config, held_out_hash, bool(saved))
            for note in start.notes:
                say(note)
            results = supervised(self.host, plan, folder, saved, say, self.stop, enough)
            run = watched(results, config, folder, saved, say, self.ledger.folder.name)
            with closing(run):
                for result in run:
                    trial.steps = result.step
                    trial.seconds += result.metrics.get("time/step", 0)
                    if result.step and config.evaluates_after(result.step):
                        reading = self.ledger.goal.read(result.step, result.metrics)
                        self.ledger.judge(trial, reading, config)
