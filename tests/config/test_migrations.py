"""`format_1/` is as the last release of that format stored it, but for the path of its folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ray_rlhf
from ray_rlhf.config import migrations
from ray_rlhf.core.fingerprint import fingerprint
from tests import kit

ADAPTER = "adapter/adapter_model.safetensors"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """All its settings leave the limits unset, and all its data has a row that was truncated."""
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)
    shutil.copytree(kit.FORMAT_1 / "base", tmp_path / "base")
    shutil.copy(kit.FORMAT_1 / "reward.py", tmp_path)
    for path in [*tmp_path.rglob("*.yaml"), *tmp_path.rglob("*.json")]:
        path.write_bytes(path.read_bytes().replace(b"FOLDER", bytes(tmp_path)))
    monkeypatch.chdir(tmp_path)


def test_a_run_opens_whole_and_ends_as_it_would_have(stored):
    last = kit.json_lines(Path("run/metrics.jsonl"))[-1]
    assert ray_rlhf.evaluate("run")["eval/reward"] == last["eval/reward"]
    assert "finished already" in kit.command("train", "run.yaml").stdout
    assert "finished already" in kit.command("train", "run/config.yaml").stdout
    assert "data.truncate=left" in kit.command("train", "run.yaml", "train.steps=4").stdout
    expected = load_file("expected_run.safetensors")
    torch.testing.assert_close(load_file(f"run/{ADAPTER}"), expected, atol=1e-4, rtol=0)


def test_a_sweeps_new_trials_have_its_stored_settings(stored):
    assert ray_rlhf.load_config("sweep/best.yaml").model.quantize_experts is True
    before = json.loads(Path("sweep/sweep.json").read_text())["trials"]
    ray_rlhf.sweep("sweep.yaml", ["trials=2"])
    assert json.loads(Path("sweep/sweep.json").read_text())["trials"][:1] == before
    found, expected = load_file(f"sweep/trials/002/{ADAPTER}"), "expected_trial.safetensors"
    torch.testing.assert_close(found, load_file(expected), atol=1e-4, rtol=0)


def test_a_stage_that_spelled_out_former_defaults_stays_finished(stored):
    assert "Stage sft has finished already" in kit.command("train", "pipeline.yaml").stdout


def test_settings_that_are_now_refused_are_migrated_to_what_they_did():
    stored = {"algorithm.kl_coef": 0.0, "algorithm.kl_target": 6.0, "rewards.1.id": "failed"}
    migrated = migrations.settings(stored | {"model.quantization": "nf4"})
    assert migrated["algorithm.kl_target"] is None and migrated["rewards.1.id"] == "function"
    assert migrated["model.quantize_experts"] is False
    assert migrations.settings(migrated) == migrated


def test_a_rewards_url_was_hashed_with_its_path_in_the_clear():
    url = "https://host/a1b2c3d4e5/score?key={}"
    config = kit.settings(rewards=[{"type": "http", "url": url.format("hush")}])
    for path, same in ("a1b2c3d4e5", True), ("f6a7b8c9d0", False):
        former = url.format("(hidden)").replace("a1b2c3d4e5", path)
        stored = {"reward_code": fingerprint([former.encode()])}
        assert migrations.has_same_code(stored, config, lambda _: ([], [])) == same
