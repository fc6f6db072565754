import socket
import sys

import pytest

import ray_rlhf
from ray_rlhf.reporting import tracking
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
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    return [(one.step, one.value) for one in events.Scalars("loss")]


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
            found += [(history.step.num, float(named["loss"]))] if "loss" in named else []
    return found


def from_mlflow(run):
    import mlflow

    client = mlflow.MlflowClient()
    (one,) = client.search_runs([client.get_experiment_by_name("ray-rlhf").experiment_id])
    assert (one.info.run_name, one.info.status) == (run.name, "FINISHED")
    assert one.data.params["lora.rank"] == "4"
    return [
        (point.step, point.value) for point in client.get_metric_history(one.info.run_id, "loss")
    ]


@pytest.mark.parametrize("read", [from_tensorboard, from_wandb, from_mlflow])
def test_a_resumed_run_is_one_tracked_run(read, capsys):
    for steps in (2, 4):
        own = [f"tracking.to={read.__name__.removeprefix('from_')}", f"train.steps={steps}"]
        run = ray_rlhf.train("offline.yaml", own)
    assert "tracker" not in capsys.readouterr().out
    lines = kit.json_lines(run / "metrics.jsonl")[1:]
    assert read(run) == [(line["step"], pytest.approx(line["loss"])) for line in lines]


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
    assert len(from_tensorboard(run)) == 3


def test_one_that_is_not_installed_is_refused_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    refused = kit.command("train", "offline.yaml", "tracking.to=wandb", status=2)
    assert "ray-rlhf[wandb]" in refused.stderr
