"""TensorBoard, Weights & Biases and MLflow, each as a context that yields a way to log a step."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_rlhf.records import Metrics

Log = Callable[[int, Metrics], Any]


@dataclass(frozen=True)
class TrackedRun:
    id: str  # the same at each resume
    project: str
    name: str
    folder: Path
    settings: dict[str, Any]
    first_step: int


@contextmanager
def tensorboard(run: TrackedRun) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    with closing(SummaryWriter(run.folder / "tensorboard", purge_step=run.first_step)) as writer:
        yield log


@contextmanager
def wandb(run: TrackedRun) -> Iterator[Log]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    with wandb.init(
        id=run.id,
        project=run.project,
        name=run.name,
        config=run.settings,
        dir=run.folder / "logs",
        resume="allow",  # it then ignores the steps that it already has
        reinit="create_new",
        # Its metadata would hold the command line, with any secret in an override.
        settings=wandb.Settings(console="off", silent=True, x_disable_meta=True),
    ) as tracked:
        yield lambda step, metrics: tracked.log(metrics, step=step, commit=True)


@contextmanager
def mlflow(run: TrackedRun) -> Iterator[Log]:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow
    from mlflow.entities import Param

    def legal(name: str) -> str:
        return re.sub(r"[^\w/ -]", "_", name)

    def log(step: int, metrics: Metrics) -> None:
        if step > last:
            named = {legal(name): value for name, value in metrics.items()}
            mlflow.log_metrics(named, step, run_id=run_id)

    client = mlflow.MlflowClient()
    known = client.get_experiment_by_name(run.project)
    experiment = known.experiment_id if known else client.create_experiment(run.project)
    if earlier := client.search_runs([experiment], f"tags.ray_rlhf_id = '{run.id}'"):
        run_id = earlier[0].info.run_id
        client.update_run(run_id, "RUNNING")
    else:
        tags = {"ray_rlhf_id": run.id}
        run_id = client.create_run(experiment, tags=tags, run_name=run.name).info.run_id
        client.log_batch(run_id, params=[Param(k, str(v)) for k, v in run.settings.items()])
    last = max((one.step for one in client.get_metric_history(run_id, "time/step")), default=-1)
    try:
        yield log
    except BaseException:
        client.set_terminated(run_id, "KILLED")
        raise
    client.set_terminated(run_id)


TRACKERS: dict[str, Callable[[TrackedRun], AbstractContextManager[Log]]] = {
    tracker.__name__: tracker for tracker in (tensorboard, wandb, mlflow)
}
