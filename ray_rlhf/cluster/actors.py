"""The sampler and the scorer as Ray actors, and the learner's handle on them."""

import os
import pkgutil
import threading
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

import ray

from ray_rlhf import notices
from ray_rlhf.cluster.channel import Channel
from ray_rlhf.cluster.heartbeats import start_heartbeat
from ray_rlhf.cluster.services import Services
from ray_rlhf.cluster.worker_env import Assignment, WorkerEnvironment
from ray_rlhf.config import user_modules
from ray_rlhf.config.settings import Config
from ray_rlhf.config.to_specs import sampler_spec
from ray_rlhf.errors import RewardError, RunError, first_line
from ray_rlhf.importing import gc_paused
from ray_rlhf.internals.ray import ping
from ray_rlhf.records import Finished, Notice, Request, Sample, Scores, Weights
from ray_rlhf.rollout.protocol import in_chunks

_GRACE_SECONDS = 10
DEATHS = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError)
_ROLES = {
    "rollout": "ray_rlhf.rollout.factory:build_sampler",
    "scorer": "ray_rlhf.rewards.scorer:Scorer",
}


class GpuShare:
    """Holds a share of one more GPU for a rollout actor, since Ray gives fractions of only one."""

    def gpu_ids(self) -> list[Any]:
        return ray.get_gpu_ids()


class RoleActor:
    """A Ray actor that holds a sampler or a scorer.

    Ray restarts it when it dies. Nothing is lost, because every call names its run and brings its
    weights. The worker is built in `load`, since an error in a constructor loses its type.
    """

    def __init__(self, environment: WorkerEnvironment, role: str, shares: list[Any]) -> None:
        self.environment, self.role, self.shares = environment, role, shares
        self.number = 0
        self.worker: Any = None
        self.forwarding = threading.Lock()

    def load(self, run: Assignment) -> int:
        if not self.number:  # Ray warns of an actor's handle among a constructor's arguments
            self.services: Services = run.services
            start_heartbeat(run.services, self.environment.name, also=self._forward_notices)
        if run.number < self.number:
            raise RunError("a run that has ended asked for more samples")
        if run.number > self.number or self.worker is None:
            self.close()
            self.number = run.number
            asking = [share.gpu_ids.options(max_task_retries=-1).remote() for share in self.shares]
            self.environment.apply(run.logs, [gpu for ids in ray.get(asking) for gpu in ids])
            user_modules.import_from(ray.get(run.code))
            config, input_files = ray.get(run.settings)
            with gc_paused():
                kind = pkgutil.resolve_name(_ROLES[self.role])
                log = run.logs / f"{self.environment.name.replace('rollout', 'vllm')}.log"
                config = input_files.localize(config, run.services)
                given = (sampler_spec(config), log) if self.role == "rollout" else (config,)
                self.worker = kind(*given)
        return os.getpid()

    def close(self) -> None:
        worker, self.worker = self.worker, None
        if worker and self.role == "rollout":
            worker.close()

    def sample(
        self, run: Assignment, weights: Weights, request: Request, size: int
    ) -> Iterator[Finished]:
        self.load(run)
        self.worker.load(weights)
        for chunk in in_chunks(self.worker, request, size):
            self._forward_notices()
            yield chunk

    def score(self, run: Assignment, *arguments: Any) -> Scores:
        self.load(run)
        scores = self.worker.score(*arguments)
        self._forward_notices()
        return scores

    def _forward_notices(self) -> None:
        """Also during a call, or the user would hear of an outage only when it is over."""
        with self.forwarding:
            for text in notices.take():
                self.services.call(Channel.send, Notice(text))


class RayWorkers:
    """The `Workers` that call Ray actors, and repeat a call whose actor died."""

    def __init__(
        self, config: Config, actors: dict[str, list[Any]], runs: dict[str, Assignment]
    ) -> None:
        self.sampler_count = len(actors["rollout"])
        self.rewards, self.restarts = config.rewards, config.cluster.max_restarts
        self.actors, self.runs, self.has_teacher = actors, runs, config.scorer_has_teacher
        self.processes: dict[str, set[int]] = {}

    def load(self) -> None:
        for role in ("scorer", "rollout"):
            for index in range(len(self.actors[role])):
                self._wait_until_ready(role, index, self._load(role, index))

    def start_sampling(
        self, weights: Weights, requests: list[Request], size: int
    ) -> list[Iterator[Finished]]:
        stored = ray.put(weights)
        return [self._sample(index, stored, one, size) for index, one in enumerate(requests)]

    def start_scoring(
        self, chunk: list[Sample], number: int, step: int, evaluating: bool
    ) -> Callable[[], Scores]:
        index = number % len(self.actors["scorer"])
        attempts = self._attempts("scorer", index, "score", chunk, step, evaluating)
        # The scorer enforces each reward's timeout itself, unless one is stuck in native code.
        seconds = sum(reward.seconds_for(len(chunk)) for reward in self.rewards) + _GRACE_SECONDS

        def wait() -> Scores:
            may_replace = self.restarts > 0
            for call in attempts:
                try:
                    return _get(call, None if self.has_teacher else seconds)
                except DEATHS as error:
                    death: Exception = error
                except ray.exceptions.GetTimeoutError as error:
                    names = " or ".join(f"'{reward.id}'" for reward in self.rewards)
                    message = f"the reward {names} gave no answer within its `timeout`"
                    if not may_replace:
                        raise RewardError(message) from None
                    death, may_replace = error, False  # the fault may be the process's
                    self._say(f"scorer-{index} is being replaced, as {message}")
                    ray.kill(self.actors["scorer"][index], no_restart=False)
                    ray.wait([call])
            raise self._gave_up("scorer", death)

        return wait

    def _sample(self, index: int, *arguments: Any) -> Iterator[Finished]:
        """After a death, repeat the whole request: a smaller batch would round differently."""
        attempts = self._attempts("rollout", index, "sample", *arguments)

        def chunks() -> Iterator[Finished]:
            delivered = 0
            for stream in attempts:
                try:
                    for chunk in islice(map(_get, stream), delivered, None):
                        delivered += 1
                        yield chunk
                    return
                except DEATHS as error:
                    death = error
            raise self._gave_up("rollout", death)

        return chunks()

    def _attempts(self, role: str, index: int, method: str, *arguments: Any) -> Iterator[Any]:
        """Start a call now, and yield it and then its retries, each once the actor has loaded."""
        call, run = getattr(self.actors[role][index], method).remote, self.runs[role]
        loading, first = self._load(role, index), call(run, *arguments)

        def attempts() -> Iterator[Any]:
            died = self._wait_until_ready(role, index, loading)
            yield call(run, *arguments) if died else first
            for _ in range(self.restarts):
                self._wait_until_ready(role, index, self._load(role, index))
                yield call(run, *arguments)

        return attempts()

    def _load(self, role: str, index: int) -> Any:
        return self.actors[role][index].load.remote(self.runs[role])

    def _wait_until_ready(self, role: str, index: int, loading: Any) -> bool:
        """Returns true if the actor died meanwhile."""
        for deaths in count():
            try:
                process = _get(loading)
                break
            except DEATHS as error:
                if deaths >= self.restarts:
                    raise self._gave_up(role, error) from None
            # Calls fail until the actor is back, so wait for that and count one death.
            ray.wait([ping(self.actors[role][index], through_restarts=True)])
            loading = self._load(role, index)
        known = self.processes.setdefault(worker := f"{role}-{index}", {process})
        if process not in known:
            known.add(process)
            self._say(f"{worker} died, and has been restarted")
        return deaths > 0

    def _say(self, line: str) -> None:
        self.runs["scorer"].services.call(Channel.send, line)

    def _gave_up(self, role: str, death: Exception) -> RunError:
        return RunError(
            f"a {role} worker died more often than cluster.max_restarts ({self.restarts}) allows; "
            f"see its log in logs/. {first_line(death)}"
        )


def _get(call: Any, timeout: float | None = None) -> Any:
    try:
        return ray.get(call, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, RunError):
            raise error.cause from None
        raise
