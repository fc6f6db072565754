"""Runs in S3, served by moto on loopback."""

import shutil
from pathlib import Path

import pytest

import ray_rlhf
from ray_rlhf.core.storage import Remote
from ray_rlhf.store import locks
from tests import kit


def train(*overrides, config="tiny.yaml", status=0):
    return kit.command("train", config, "cluster.inline=true", *overrides, status=status)


def test_a_run_resumes_from_s3_alone_and_serves_as_a_run(project, s3, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    shared = "train.checkpoint_every=1", f"output_dir={s3}/run"
    train(*shared, "train.steps=2")
    shutil.rmtree(project.parent / "cache", ignore_errors=True)
    assert "checkpoint of step 2" in train(*shared, "train.steps=4").stdout
    train("train.steps=4")
    copy = kit.download(f"{s3}/run", project / "copy")
    kit.assert_same_run(copy, project / "runs/tiny")
    assert sorted(p.name for p in copy.glob("checkpoints/*")) == ["step-000003", "step-000004"]
    assert (copy / "previous/1/adapter/adapter_config.json").exists()

    for command, *rest in (("generate", "the film"), ("eval", "--json")):
        found, wanted = (kit.command(command, run, *rest) for run in (f"{s3}/run", "runs/tiny"))
        assert found.stdout == wanted.stdout
    kit.command("export", f"{s3}/run", "merged")
    assert (
        "is part of the earlier run" in train(*shared, f"model.adapter={s3}/run", status=2).stderr
    )
    assert f"{s3}/run/previous/2" in train(*shared, "train.resume=false", "train.steps=1").stdout
    assert len(kit.json_lines(kit.download(f"{s3}/run", project / "again") / "metrics.jsonl")) == 2
    assert len(kit.json_lines(project / "again/previous/2/metrics.jsonl")) == 5


@pytest.mark.long
def test_a_pipelines_stages_find_each_other_in_s3(project, s3):
    stages = """stages:
      sft: {lora: null}
      judge: {algorithm: {name: reward_model}, model: {adapter: sft}}
      ppo:
        model: {adapter: sft}
        algorithm: {name: ppo}
        rewards: [{type: model, name: judge}]
        train: {steps: 1, batch_size: 4}
    """
    Path("all.yaml").write_text(Path("offline.yaml").read_text() + stages)
    assert ray_rlhf.train("all.yaml", [f"output_dir={s3}/all"]) == f"{s3}/all/ppo"
    local = ray_rlhf.train("all.yaml")
    kit.assert_same_run(kit.download(f"{s3}/all/ppo", project / "copy"), local)
    assert "/cache" not in (project / "copy/config.yaml").read_text()
    assert train(f"output_dir={s3}/all", config="all.yaml").stdout.count("finished already") == 3


def test_a_lease_keeps_other_machines_out_only_while_it_beats(project, s3, monkeypatch):
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.1)
    theirs = locks.Lease(Remote(f"{s3}/run"), "another machine")
    with theirs.held(print):
        assert "a live run" in train(f"output_dir={s3}/run", status=2).stderr
    theirs._write(7, theirs.remote)
    with locks.Lease(theirs.remote, "ours").held(print), pytest.raises(ray_rlhf.RunError):
        theirs.confirm()
    with pytest.raises(ray_rlhf.RunError, match="taken"):  # also once that run has ended
        theirs.confirm()


def test_a_cache_that_is_cleared_during_a_run_takes_nothing_stored_with_it(project, s3):
    def clearing(responses, trainer_state):
        if trainer_state.global_step == 2:
            shutil.rmtree(project.parent / "cache", ignore_errors=True)
        return [*map(len, responses)]

    settings = ["cluster.inline=true", "train.checkpoint_every=1", f"output_dir={s3}/run"]
    with pytest.raises(ray_rlhf.RunError, match="cannot write"):
        ray_rlhf.train("tiny.yaml", settings, rewards=clearing)
    assert {"config.yaml", "checkpoints/step-000002/manifest.json"} < set(kit.stored(f"{s3}/run"))


def test_bad_uris_and_other_peoples_files(project, s3):
    with Remote(f"{s3}/run").write("adapter/mine.txt") as file:
        file.write(b"mine")
    assert "not from a run" in train(f"output_dir={s3}/run", status=2).stderr
    assert (kit.download(f"{s3}/run", project / "copy") / "adapter/mine.txt").read_text() == "mine"
    assert "cannot use s3://absent/run" in train("output_dir=s3://absent/run", status=2).stderr
    assert "cannot use s4://" in train("output_dir=s4://bucket/run", status=2).stderr
    assert "secret" not in train("output_dir=s3://key:secret@bucket/run", status=2).output
    assert "there is no run at" in kit.command("eval", f"{s3}/none", status=2).stderr
