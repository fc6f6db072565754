"""Short outages. benchmarks/outages.py has a minute's of each service."""

import os
from functools import partial

import pytest

import ray_rlhf
from ray_rlhf.core import storage
from tests import kit, services
from tests.rollout.stand_in import serving

pytestmark = pytest.mark.usefixtures("short_pauses")


def test_an_outage_of_each_service_changes_nothing(project, s3, gpt2, monkeypatch):
    given = ["cluster.inline=true", "train.checkpoint_every=1", "rollout.max_new_tokens=3"]
    moto = os.environ["AWS_ENDPOINT_URL"]
    with serving(gpt2) as vllm:
        for seconds, output in ((0, "unbroken"), (0.6, f"{s3}/run")):
            with services.all_four(vllm.url, moto, seconds) as (settings, endpoint, outages):
                monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
                ray_rlhf.train("tiny.yaml", [*given, *settings, f"output_dir={output}"])
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto)
    assert all(outage.failed for outage in outages.values())
    kit.assert_same_run(kit.download(f"{s3}/run", project / "copy"), project / "unbroken")


def failing_store(seconds, starts):
    working = partial(services.forward, os.environ["AWS_ENDPOINT_URL"])
    return services.serving(services.Outage(working, services.failing_s3, seconds, starts))


def test_an_upload_outlasts_more_503s_than_pyarrow_retries(s3, monkeypatch):
    said = []
    with failing_store(12, lambda asked: asked.method == "PUT") as store:
        monkeypatch.setenv("AWS_ENDPOINT_URL", store.url)
        remote = storage.Remote(f"{s3}/run", said.append)
        with remote.write("file") as file:
            file.write(b"whole")
        assert remote.read("file").read() == b"whole"
    assert said == [f"The store of {s3}/run failed (SLOW_DOWN); retrying"]


def test_a_run_that_s3_ended_goes_on_from_its_newer_local_checkpoint(project, s3, monkeypatch):
    given = ["cluster.inline=true", "train.checkpoint_every=1", f"output_dir={s3}/run"]
    train = partial(kit.command, "train", "tiny.yaml", *given)
    with (
        failing_store(3600, lambda asked: "/step-000002/" in asked.path) as store,
        monkeypatch.context() as patch,
    ):
        patch.setenv("AWS_ENDPOINT_URL", store.url)
        patch.setattr(storage, "Service", partial(storage.Service, seconds=0.1))
        assert "AWS Error" in (said := train(status=1).stderr), said
    assert "checkpoints/step-000002/manifest.json" not in kit.stored(f"{s3}/run")
    assert "checkpoint of step 2" in train().stdout
    train("output_dir=unbroken")
    kit.assert_same_run(kit.download(f"{s3}/run", project / "copy"), project / "unbroken")
