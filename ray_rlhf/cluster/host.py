"""Hosting a run on Ray. The driver owns every actor, and ends them all when the run ends."""

import os
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import ray

from ray_rlhf import hardware
from ray_rlhf.cluster.actors import RayWorkers, RoleActor
from ray_rlhf.cluster.process import Seat
from ray_rlhf.cluster.trainer import Supervisor
from ray_rlhf.config.base import chosen
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import InputError, RunError, first_line
from ray_rlhf.records import StepResult
from ray_rlhf.reporting.folder import RunFolder
from ray_rlhf.rewards.scorer import Scorer
from ray_rlhf.rollout.sampler import Sampler
from ray_rlhf.training.plan import Plan

_WIND_UP_SECONDS = 60


class RayHost:
    def __init__(self, private: bool) -> None:
        self.private = private
        self.resources = ray.cluster_resources()
        self.gpus = self.resources.get("GPU", 0)
        if private:
            self.hardware = hardware.probe()
        else:
            probe = ray.remote(_probe).options(num_cpus=0, num_gpus=0.01 if self.gpus else 0)
            self.hardware = ray.get(probe.remote())

    def resolve(self, plan: Plan) -> Plan:
        plan = plan.resolved(self.hardware, self.gpus if self.hardware.cuda else 0)
        _check_room(plan.config, self.resources)
        try:
            ray.cloudpickle.dumps(plan.config)
        except Exception as error:
            raise InputError(
                f"a reward cannot be sent to Ray's workers ({first_line(error)}); name it as "
                "file.py:name, or set cluster.inline=true"
            ) from None
        return plan

    def run(self, plan: Plan, folder: RunFolder) -> Generator[StepResult, None, None]:
        # Only the scorers get the reward callables, and whatever those import.
        bare = Config.model_validate(plan.config.model_dump())
        with ExitStack() as actors:

            def start(kind: type, *args: Any, **options: Any) -> Any:
                actor = ray.remote(kind).options(**options).remote(*args)
                actors.callback(ray.kill, actor)
                return actor

            def start_role(role: str, build: type, config: Config) -> list[Any]:
                settings, started = getattr(config, role), []
                for index in range(settings.workers if role in config.roles else 0):
                    seat = self._seat(config, role, index, folder)
                    options = {"num_cpus": 1, "num_gpus": settings.gpus}
                    started.append(start(RoleActor, seat, build, config, **options))
                    started[-1].load.remote()
                return started

            seat = Seat(folder.logs / "ray_train.log", threads=1, cuda=False)
            supervisor = start(Supervisor, seat, num_cpus=0, max_concurrency=3)
            samplers = start_role("rollout", Sampler, bare)
            scorers = start_role("scorer", Scorer, plan.config)
            job = {
                "seat": self._seat(bare, "learner", 0, folder),
                "plan": ray.put(replace(plan, config=bare)),
                "workers": RayWorkers(bare, samplers, scorers),
                "folder": folder,
                "supervisor": supervisor,
            }
            fitted = supervisor.fit.remote(job, chosen(bare.learner.gpus))
            if not self.private:  # a private Ray ends with the run, and takes everything with it
                actors.callback(_wind_up, supervisor, fitted)
            while (news := ray.get(supervisor.take.remote())) is not None:
                if isinstance(news, RunError):
                    raise news
                yield news
            ray.get(fitted)

    def _seat(self, config: Config, role: str, index: int, folder: RunFolder) -> Seat:
        settings = getattr(config, role)
        threads = max(self.hardware.threads // settings.workers, 1)
        return Seat(folder.logs / f"{role}-{index}.log", threads, cuda=settings.gpus > 0)


def _wind_up(supervisor: Any, fitted: Any) -> None:
    """Killing the supervisor at once would leave the learner's share of the cluster reserved."""
    supervisor.stop.remote()
    ray.wait([fitted], timeout=_WIND_UP_SECONDS)


def _probe() -> hardware.Hardware:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return replace(hardware.probe(), threads=cores or 1)


def _check_room(config: Config, resources: dict[str, float]) -> None:
    for resource in ("CPU", "GPU"):
        needs = {
            role: settings.workers * (chosen(settings.gpus) if resource == "GPU" else 1)
            for role, settings in config.roles.items()
        }
        if round(sum(needs.values()), 4) > resources.get(resource, 0):
            listed = ", ".join(f"{role} {need:g}" for role, need in needs.items())
            raise InputError(
                f"the run needs {sum(needs.values()):g} {resource}s ({listed}), "
                f"but Ray has {resources.get(resource, 0):g}"
            )
