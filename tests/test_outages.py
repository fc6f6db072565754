"""Short outages. benchmarks/outages.py has a minute's of each service."""

import os

import pytest

import ray_rlhf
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
