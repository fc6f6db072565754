"""TensorBoard, Weights & Biases and MLflow, each as a context that yields a way to log a step.

Each is opened at a step, and first forgets whatever it has from that step on.
"""

import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ray_rlhf.core.records import Metrics, is_evaluated
from ray_rlhf.store.files import write_atomically

Log = Callable[[int, Metrics], Any]
_MLFLOW_ID, _MLFLOW_STEP = "ray_rlhf_id", "ray_rlhf_step"  # tags


@dataclass(frozen=True)
class TrackedRun:
    id: str  # the same at each resume
    project: str
    name: str
    folder: Path
    settings: dict[str, Any]
    first_step: int = 0
    last_sent: int = -1  # the last step that the tracker may have, as far as the run knows


class Tracker(NamedTuple):
    log: Log  # it may be called again for the latest step, with more metrics
    last_step: int  # that it has, or -1. Any steps between that and `first_step` are sent first


@contextmanager
def tensorboard(run: TrackedRun) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    def log(step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    folder = run.folder / "tensorboard"
    kept = [_cut_events(path, run.first_step) for path in folder.glob("events.out.tfevents.*")]
    last = max(kept, default=-1)
    with closing(SummaryWriter(folder, purge_step=last + 1)) as writer:
        yield Tracker(log, last)


def _cut_events(path: Path, step: int) -> int:
    """Delete the events from this step on, and return the last step that is left.

    A `purge_step` is not enough, as TensorBoard's fast loader ignores it.
    """
    from tensorboard.compat.proto.event_pb2 import Event

    last, end, size = -1, 0, path.stat().st_size
    with path.open("rb") as file:
        # A record is its length in 8 bytes, a checksum in 4, the event, and another checksum.
        while end + 16 + (length := int.from_bytes(file.read(12)[:8], "little")) <= size:
            event = Event.FromString(file.read(length + 4)[:length])
            if event.step >= step:
                break
            end = file.tell()
            if event.HasField("summary"):
                last = max(last, event.step)
    if last < 0:
        path.unlink()
    elif end < size:
        os.truncate(path, end)
    return last


@contextmanager
def wandb(run: TrackedRun) -> Iterator[Tracker]:
    """Not every server can rewind a run, so one that is ahead is replaced by a new one."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    def start(run_id: str) -> Any:
        return wandb.init(
            id=run_id,
            project=run.project,
            name=run.name,
            config=run.settings,
            dir=logs,
            resume="allow",
            reinit="create_new",
            # Its metadata would hold the command line, with any secret in an override.
            settings=wandb.Settings(console="off", silent=True, x_disable_meta=True),
        )

    def log(step: int, metrics: Metrics) -> None:
        # A committed step takes nothing more, so one that may yet be evaluated waits for the next.
        tracked.log(metrics, step=step, commit=is_evaluated(metrics))

    logs = run.folder / "logs"
    id_file = logs / "wandb_id.txt"
    run_id = id_file.read_text().strip() if id_file.exists() else run.id
    offline_folders = f"wandb/offline-run-*-{run_id}*"  # two starts in a second get a suffix
    last_offline = run.last_sent if any(logs.glob(offline_folders)) else -1
    tracked = start(run_id)
    last = last_offline if tracked.offline else tracked.step - 1
    if last >= run.first_step:
        tracked.tags = (*(tracked.tags or ()), "replaced")
        tracked.finish()
        for folder in list(logs.glob(offline_folders)):  # so that `wandb sync` leaves them out
            (logs / "wandb_replaced").mkdir(exist_ok=True)
            folder.rename(logs / "wandb_replaced" / folder.name)
        write_atomically(id_file, (run_id := secrets.token_hex(8)).encode())
        tracked, last = start(run_id), -1
    with tracked:
        yield Tracker(log, last)


@contextmanager
def mlflow(run: TrackedRun) -> Iterator[Tracker]:
    """MLflow cannot delete a metric, so a run that is ahead is replaced by a new one."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow
    from mlflow.entities import Metric, Param, RunTag

    def log(step: int, metrics: Metrics) -> None:
        now = int(1000 * time.time())
        named = [Metric(re.sub(r"[^\w/ -]", "_", k), v, now, step) for k, v in metrics.items()]
        client.log_batch(run_id, named, tags=[RunTag(_MLFLOW_STEP, str(step))])

    client = mlflow.MlflowClient()
    known = client.get_experiment_by_name(run.project)
    experiment = known.experiment_id if known else client.create_experiment(run.project)
    run_id, last = None, -1
    if found := client.search_runs([experiment], f"tags.{_MLFLOW_ID} = '{run.id}'"):
        run_id, last = found[0].info.run_id, _last_in_mlflow(client, found[0])
    if run_id and last >= run.first_step:
        client.set_terminated(run_id, "KILLED")
        client.delete_run(run_id)  # it stays among the deleted runs, and can be restored
        run_id, last = None, -1
    if run_id:
        client.update_run(run_id, "RUNNING")
    else:
        tags = (found[0].data.tags if found else {}) | {_MLFLOW_ID: run.id, _MLFLOW_STEP: "-1"}
        tags.pop("mlflow.runName", None)
        run_id = client.create_run(experiment, tags=tags, run_name=run.name).info.run_id
        client.log_batch(run_id, params=[Param(k, str(v)) for k, v in run.settings.items()])
    try:
        yield Tracker(log, last)
    except BaseException:
        client.set_terminated(run_id, "KILLED")
        raise
    client.set_terminated(run_id)


def _last_in_mlflow(client: Any, tracked: Any) -> int:
    if tag := tracked.data.tags.get(_MLFLOW_STEP):
        return int(tag)
    history = client.get_metric_history(tracked.info.run_id, "time/step")  # an earlier release's
    return max((point.step for point in history), default=-1)


TRACKERS: dict[str, Callable[[TrackedRun], AbstractContextManager[Tracker]]] = {
    tracker.__name__: tracker for tracker in (tensorboard, wandb, mlflow)
}
