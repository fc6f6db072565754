"""The sampler and the scorer as Ray actors."""

import os
import pkgutil
from collections.abc import Iterator
from functools import partial
from typing import Any

import ray

from ray_rlhf.cluster.channel import forward_notices
from ray_rlhf.cluster.heartbeats import start_heartbeat
from ray_rlhf.cluster.services import Services
from ray_rlhf.cluster.worker_env import Assignment, WorkerEnvironment
from ray_rlhf.config import user_modules
from ray_rlhf.config.to_specs import sampler_spec
from ray_rlhf.core.errors import RunError
from ray_rlhf.core.importing import gc_paused
from ray_rlhf.core.records import Request, Scores, Weights
from ray_rlhf.rollout.protocol import in_chunks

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
        self.workers: dict[int, Any] = {}  # the run's own under 0, and a scorer for each trial

    def load(self, run: Assignment) -> int:
        if not self.number:  # Ray warns of an actor's handle among a constructor's arguments
            self.services: Services = run.services
            forward = partial(forward_notices, run.services)
            start_heartbeat(run.services, self.environment.name, also=forward)
        if run.number < self.number:
            raise RunError("a run that has ended asked for more samples")
        if run.number > self.number:
            self.close()
            self.number = run.number
        if run.trial not in self.workers:
            asking = [share.gpu_ids.options(max_task_retries=-1).remote() for share in self.shares]
            self.environment.apply(run.logs, [gpu for ids in ray.get(asking) for gpu in ids])
            user_modules.import_from(ray.get(run.code))
            config, input_files = ray.get(run.settings)
            with gc_paused():
                kind = pkgutil.resolve_name(_ROLES[self.role])
                log = run.logs / f"{self.environment.name.replace('rollout', 'vllm')}.log"
                config = input_files.localize(config, run.services)
                given = (sampler_spec(config), log) if self.role == "rollout" else (config,)
                self.workers[run.trial] = kind(*given)
        return os.getpid()

    def close(self) -> None:
        workers, self.workers = self.workers, {}
        for worker in workers.values() if self.role == "rollout" else ():
            worker.close()

    def remove_trial(self, trial: int) -> None:
        self.workers.pop(trial, None)

    def sample(
        self, run: Assignment, weights: Weights, request: Request, size: int
    ) -> Iterator[Any]:
        """Yield each chunk's trunk outputs, which the driver only passes on, and then the chunk."""
        self.load(run)
        self.workers[0].load(weights)
        for chunk in in_chunks(self.workers[0], request, size):
            forward_notices(self.services)
            yield [response.trunk for response in chunk.responses.values()]
            yield chunk.without_trunks()

    def score(self, run: Assignment, *arguments: Any) -> Scores:
        self.load(run)
        scores = self.workers[run.trial].score(*arguments)
        forward_notices(self.services)
        return scores
