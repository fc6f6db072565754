"""One run's workers on Ray. A call to a sampler or a scorer that died is repeated."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import replace
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import Any

import ray

from ray_rlhf.cluster import Observer
from ray_rlhf.cluster.actors import DEATHS
from ray_rlhf.cluster.input_files import DriverFile, InputFiles
from ray_rlhf.cluster.learner_rank import RANK_DIED, RankServer, stored_weights
from ray_rlhf.cluster.worker_group import WorkerGroup
from ray_rlhf.cluster.workers import Workers, sampler_count
from ray_rlhf.config.rewards import FunctionReward
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import RewardError, RunError, WorkerLost, first_line
from ray_rlhf.core.internals.ray import ping
from ray_rlhf.core.records import Finished, Request, Sample, Scores, Snapshot
from ray_rlhf.planning.plan import Plan
from ray_rlhf.rewards.outcomes import merged
from ray_rlhf.rewards.scorer import Scorer

_GRACE_SECONDS = 10


class RayWorkers(Workers):
    """Rewards that are Python objects run here in the driver, unless it `sends_rewards`."""

    def __init__(
        self, group: WorkerGroup, config: Config, sends_rewards: bool, trial: int = 0
    ) -> None:
        super().__init__(group.ranks, sampler_count(config))
        self.sends_rewards, self.trial = sends_rewards, trial
        self.group, self.config, self.restarts = group, config, config.cluster.max_restarts
        self.own_rewards = [
            reward
            for reward in config.rewards
            if isinstance(reward, FunctionReward) and reward.function and not sends_rewards
        ]
        own = {reward.id for reward in self.own_rewards}
        self.sent_rewards = [reward for reward in config.rewards if reward.id not in own]
        self.processes: dict[str, set[int]] = {}
        self.cancelled = False

    def start(self, plan: Plan, start: Snapshot | None, logs: Path, observer: Observer) -> None:
        self.runs = self.group.start(
            plan.config, self.settings_by_role(plan, start), logs, observer
        )
        self.wait_for_actors("scorer", "rollout")
        list(self.group.replies())
        self.group.scheduling.close()

    def add_trial(self, number: int, plan: Plan, start: Snapshot | None) -> Workers:
        own = RayWorkers(self.group, plan.config, self.sends_rewards, number)
        own.runs = {
            role: replace(self.runs[role], settings=ray.put(settings), trial=number)
            for role, settings in own.settings_by_role(plan, start).items()
            if role != "rollout"
        }
        own.wait_for_actors("scorer")
        own.call(RankServer.open, own.runs["learner"])
        return own

    def wait_for_actors(self, *roles: str) -> None:
        _ = self.own_scorer
        for role in roles:
            for index in range(len(self.group.actors[role])):
                self._wait_until_ready(role, index, self._load(role, index))

    def settings_by_role(self, plan: Plan, start: Snapshot | None) -> dict[str, Any]:
        """Code that is held in memory, and what it imports, goes only to the role that calls it."""
        config = plan.config
        bare = Config.model_validate(config.model_dump())
        with_env = bare.model_copy(update={"env": config.env})
        learner = bare if sampler_count(config) else with_env
        learner = learner.model_copy(update={"algorithm": config.algorithm})
        scorer = with_env.model_copy(update={"rewards": self.sent_rewards})
        options, tensors = plan.learner_options, start and DriverFile.of(start.tensors)
        return {
            "learner": (learner, InputFiles.of(config, "learner"), options, start, tensors),
            "rollout": (with_env, InputFiles.of(config, "rollout")),
            "scorer": (scorer, InputFiles.of(scorer, "scorer")),
        }

    @cached_property
    def own_scorer(self) -> Scorer:
        return Scorer(self.config.model_copy(update={"rewards": self.own_rewards}), sampled=False)

    @property
    def sound(self) -> bool:
        return not self.group.failure

    def cancel(self) -> bool:
        self.cancelled = True
        return True

    def close(self, clean: bool = True) -> None:
        if clean and self.sound and not self.group.busy:
            self.call(RankServer.close, self.trial)
            self.group.idle = not self.trial
            for actor in self.group.actors["scorer"] if self.trial else ():
                actor.remove_trial.remote(self.trial)

    def start_scoring(
        self, chunk: list[Sample], number: int, step: int, evaluating: bool
    ) -> Callable[[], Scores]:
        index = number % len(self.group.actors["scorer"])
        attempts = self._attempts("scorer", index, "score", chunk, step, evaluating)

        def wait() -> Scores:
            if not self.own_rewards:
                return self._scores(index, attempts, len(chunk))
            own = self.own_scorer.score(chunk, step, evaluating)
            return merged(self.config, self._scores(index, attempts, len(chunk)), own)

        return wait

    def _serve(self, method: Callable[..., Any], arguments: tuple[Any, ...]) -> Iterator[Any]:
        self.group.post(method, arguments, self.trial)
        return self.group.replies()

    def _export_weights(self, version: Any) -> Any:
        return self.call(stored_weights, version)[0]

    def _start_samplers(
        self, weights: Any, requests: list[Request], size: int
    ) -> list[Iterator[Finished]]:
        return [
            self._sample(index, weights, request, size) for index, request in enumerate(requests)
        ]

    def _scores(self, index: int, attempts: Iterator[Any], samples: int) -> Scores:
        """The scorer enforces each reward's timeout itself, unless one is stuck in native code."""
        seconds = sum(reward.seconds_for(samples) for reward in self.sent_rewards) + _GRACE_SECONDS
        may_replace = self.restarts > 0
        for call in attempts:
            try:
                return self._get(call, math.inf if self.config.scorer_has_teacher else seconds)
            except DEATHS as error:
                death: Exception = error
            except TimeoutError as error:
                names = " or ".join(f"'{reward.id}'" for reward in self.sent_rewards)
                message = f"the reward {names} gave no answer within its `timeout`"
                if not may_replace:
                    raise RewardError(message) from None
                death, may_replace = error, False  # the fault may be the process's
                self.group.observer.say(f"scorer-{index} is being replaced, as {message}")
                ray.kill(self.group.actors["scorer"][index], no_restart=False)
                self._wait(call)
        raise self._gave_up("scorer", death)

    def _sample(self, index: int, *arguments: Any) -> Iterator[Finished]:
        """After a death, repeat the whole request: a smaller batch would round differently."""
        attempts = self._attempts("rollout", index, "sample", *arguments)

        def chunks() -> Iterator[Finished]:
            delivered = 0
            for stream in attempts:
                try:
                    for chunk in islice(self._chunks(stream), delivered, None):
                        delivered += 1
                        yield chunk
                    return
                except DEATHS as error:
                    death = error
            raise self._gave_up("rollout", death)

        return chunks()

    def _chunks(self, stream: Any) -> Iterator[Finished]:
        """If the stream ends with half a pair, that half is its error."""
        while trunks := self._next(stream):
            yield self._get(self._next(stream) or trunks).with_trunks_in(trunks)

    def _next(self, stream: Any) -> Any:
        self._wait(stream)
        return next(stream, None)

    def _attempts(self, role: str, index: int, method: str, *arguments: Any) -> Iterator[Any]:
        """Start a call now, and yield it and then its retries, each once the actor has loaded."""
        call, run = getattr(self.group.actors[role][index], method).remote, self.runs[role]
        loading, first = self._load(role, index), call(run, *arguments)

        def attempts() -> Iterator[Any]:
            died = self._wait_until_ready(role, index, loading)
            yield call(run, *arguments) if died else first
            for _ in range(self.restarts):
                self._wait_until_ready(role, index, self._load(role, index))
                yield call(run, *arguments)

        return attempts()

    def _load(self, role: str, index: int) -> Any:
        return self.group.actors[role][index].load.remote(self.runs[role])

    def _wait_until_ready(self, role: str, index: int, loading: Any) -> bool:
        """Returns true if the actor died meanwhile."""
        for deaths in count():
            try:
                process = self._get(loading)
                break
            except DEATHS as error:
                if deaths >= self.restarts:
                    raise self._gave_up(role, error) from None
            # Calls fail until the actor is back, so wait for that and count one death.
            self._wait(ping(self.group.actors[role][index], through_restarts=True))
            loading = self._load(role, index)
        known = self.processes.setdefault(worker := f"{role}-{index}", {process})
        if process not in known:
            known.add(process)
            self.group.observer.say(f"{worker} died, and has been restarted")
        return deaths > 0

    def _wait(self, call: Any, seconds: float = math.inf) -> None:
        """Watch the workers until the call is done."""
        deadline = time.monotonic() + seconds
        while not (self.cancelled or self.group.is_done(call)):
            if time.monotonic() > deadline:
                raise TimeoutError("it gave no answer")
        if self.cancelled:
            raise CancelledError

    def _get(self, call: Any, seconds: float = math.inf) -> Any:
        self._wait(call, seconds)
        try:
            return ray.get(call)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            if isinstance(cause, ray.exceptions.ObjectLostError):  # rank 0 owns the weights
                self.group.fail(WorkerLost(RANK_DIED))
            if isinstance(cause, RunError):
                raise cause from None
            raise

    def _gave_up(self, role: str, death: Exception) -> RunError:
        self.group.check()  # it may have died with its node
        return RunError(
            f"a {role} worker died more often than cluster.max_restarts ({self.restarts}) allows; "
            f"see its log in logs/. {first_line(death)}"
        )
