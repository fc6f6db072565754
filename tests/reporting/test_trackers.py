import shutil
import socket
import sys

import pytest

import ray_rlhf
from ray_rlhf.core.records import StepResult
from ray_rlhf.reporting import tracking
from ray_rlhf.reporting.trackers import TrackedRun
from ray_rlhf.store.journal import Journal
from tests import kit


@pytest.fixture(autouse=True)
def local(project, monkeypatch):
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CACHE_DIR": project / "cache",
        "WANDB_CONFIG_DIR": project / "cache",
        "MLFLOW_TRACKING_URI": f"sqlite:///{project}/mlflow.db",
    }.items():
        monkeypatch.setenv(name, str(value))


def from_tensorboard(run):
    """Every event counts, since TensorBoard's loaders differ in what they purge."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    events = (
        e for path in run.glob("tensorboard/*") for e in LegacyEventFileLoader(str(path)).Load()
    )
    return [(e.step, one.tag, one.simple_value) for e in events for one in e.summary.value]


def from_wandb(run):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()
    files, found = sorted(run.glob("logs/wandb/offline-*/*.wandb")), []
    assert len({file.name for file in files}) == 1  # its id
    for file in files:
        # After its header, each record has a checksum, a length and a type. These fit one block.
        content = file.read_bytes()[7:]
        while len(content) > 7:
            size = int.from_bytes(content[4:6], "little")
            history, content = Record.FromString(content[7 : 7 + size]).history, content[7 + size :]
            named = {item.key or item.nested_key[0]: item.value_json for item in history.item}
            found += [(history.step.num, k, float(v)) for k, v in named.items() if k[0] != "_"]
    return found


def from_mlflow(run):
    import mlflow

    client = mlflow.MlflowClient()
    (one,) = client.search_runs([client.get_experiment_by_name("ray-rlhf").experiment_id])
    assert (one.info.run_name, one.info.status) == (run.name, "FINISHED")
    assert one.data.params["lora.rank"] == "4"
    points = (
        p for name in one.data.metrics for p in client.get_metric_history(one.info.run_id, name)
    )
    return [(point.step, point.key, point.value) for point in points]


def assert_tracked(run, *readers):
    """Each tracker has every number of metrics.jsonl once, and no other."""
    expected = [
        (line["step"], name, pytest.approx(value))
        for line in kit.json_lines(run / "metrics.jsonl")
        for name, value in sorted(line.items())
        if name != "step" and value is not None
    ]
    for read in readers or (from_tensorboard, from_wandb, from_mlflow):
        assert sorted(read(run)) == expected, read.__name__


class StopAt5:
    def on_step(self, step, metrics):
        return "stop" if step == 5 else None


def test_trackers_match_the_metrics_after_resuming_going_back_and_a_stop(capsys):
    own = ["tracking.to=[tensorboard, wandb, mlflow]", "train.checkpoint_every=2"]
    for steps in (2, 3):
        run = ray_rlhf.train("offline.yaml", [*own, f"train.steps={steps}"])
    assert_tracked(run)
    assert not (run / "logs/wandb_replaced").exists()

    for lost in ("adapter", "checkpoints/step-000003"):  # step 3 is not evaluated the second time
        shutil.rmtree(run / lost)
    ray_rlhf.train("offline.yaml", [*own, "train.steps=9"], callbacks=StopAt5())
    last = kit.json_lines(run / "metrics.jsonl")[-1]
    assert (
        last["step"] == 5 and "eval/loss" in last and "The tracker" not in capsys.readouterr().out
    )
    assert_tracked(run)


def test_trackers_get_what_they_missed_and_follow_restarts_within_a_run(project):
    (folder := project / "run").mkdir()
    journal, said = Journal(folder), []
    run = TrackedRun("id", "ray-rlhf", "run", folder, {"lora.rank": 4})
    journal.record(StepResult(1, {"loss": 0.5}, [], []))
    with tracking.tracking(["tensorboard", "wandb", "mlflow"], run, journal, said.append) as log:
        for loss, step in enumerate([2, 3, 4, 3, 4, 4, 5]):
            journal.cut_after(step - 1)
            journal.record(StepResult(step, {"loss": loss}, [], []))
            log(step, {"loss": loss})
        journal.cut_after(4)
    assert not said
    assert_tracked(folder)


def test_a_server_that_never_answers_stops_no_training(monkeypatch, capsys):
    monkeypatch.setattr(tracking, "_FLUSH_SECONDS", 0.5)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        run = ray_rlhf.train("offline.yaml", ["tracking.to=mlflow"])
    assert (run / "adapter").is_dir() and "mlflow does not answer" in capsys.readouterr().out


def test_a_fault_is_told_once_and_the_other_trackers_go_on(monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nowhere://x")
    run = ray_rlhf.train("offline.yaml", ["tracking.to=[mlflow, tensorboard]"])
    assert capsys.readouterr().out.count("The tracker mlflow failed") == 1
    assert_tracked(run, from_tensorboard)


def test_one_that_is_not_installed_is_refused_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    refused = kit.command("train", "offline.yaml", "tracking.to=wandb", status=2)
    assert "ray-rlhf[wandb]" in refused.stderr
