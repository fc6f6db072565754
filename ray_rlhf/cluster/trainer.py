"""The learner under Ray Train."""

import os
import queue
from typing import Any

import ray

from ray_rlhf.cluster.process import Seat
from ray_rlhf.errors import RunError
from ray_rlhf.records import StepResult


class Supervisor:
    """An actor that runs Ray Train and relays the learner's results to the driver.

    `ray.train.report` may block for seconds, so the results do not go through it.
    """

    def __init__(self, seat: Seat) -> None:
        seat.take()
        self.news: queue.SimpleQueue[StepResult | RunError | None] = queue.SimpleQueue()
        self.learners: list[Any] = []
        self.stopped = False

    def fit(self, job: dict[str, Any], gpus: float) -> None:
        # The watcher is one more process to start, and nothing here listens to it.
        os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"
        from ray.train import RunConfig, ScalingConfig
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        resources = {"CPU": 1, "GPU": gpus} if gpus else {"CPU": 1}
        try:
            # TorchTrainer would add only a process group, whose store listens on every interface.
            DataParallelTrainer(
                _learn,
                train_loop_config=job,
                scaling_config=ScalingConfig(
                    num_workers=1, use_gpu=gpus > 0, resources_per_worker=resources
                ),
                run_config=RunConfig(name="ray_train", storage_path=str(job["folder"].logs)),
            ).fit()
        finally:
            self.news.put(None)

    def enrol(self, learner: Any) -> None:
        self.learners.append(learner)
        if self.stopped:
            self.stop()

    def stop(self) -> None:
        """`fit` cannot be cancelled, but it returns Train's resources once the learner is dead."""
        self.stopped = True
        for learner in self.learners:
            ray.kill(learner)

    def put(self, item: StepResult | RunError) -> None:
        self.news.put(item)

    def take(self) -> StepResult | RunError | None:
        return self.news.get()


def _learn(job: dict[str, Any]) -> None:
    job["seat"].take()
    ray.get(job["supervisor"].enrol.remote(ray.get_runtime_context().current_actor))
    from ray_rlhf.training import loop

    try:
        for result in loop.run(ray.get(job["plan"]), job["workers"], job["folder"]):
            ray.get(job["supervisor"].put.remote(result))
    except RunError as error:  # Train would take it for a crash, and bury its message
        ray.get(job["supervisor"].put.remote(error))
