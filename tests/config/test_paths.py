from pathlib import Path

import pytest

from ray_rlhf.config.paths import resolve_output_dir
from tests import kit


def test_a_jobs_relative_output_dir_outlasts_its_working_directory(project, tmp_path, monkeypatch):
    copy = tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_0"
    copy.mkdir(parents=True)
    monkeypatch.chdir(copy)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    printed = kit.command("train", project / "offline.yaml", "output_dir=runs/a").stdout
    assert f"The run's folder is {Path.home()}/ray-rlhf/runs/a\n" in printed
    assert (Path.home() / "ray-rlhf/runs/a/adapter").is_dir() and not list(copy.iterdir())


@pytest.mark.parametrize("kind", ["a run", "a pipeline", "a sweep"])
def test_a_job_under_kuberay_needs_an_output_dir_that_outlasts_its_pod(project, monkeypatch, kind):
    monkeypatch.setenv("RAY_USAGE_STATS_KUBERAY_IN_USE", "1")
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    file = Path("offline.yaml")
    if kind == "a pipeline":
        file.write_text(file.read_text() + "stages: {only: {}}")
    if kind == "a sweep":
        file = Path("search.yaml")
        file.write_text("base: offline.yaml\nspace: {lora.rank: {choice: [2, 4]}}")
    refusal = kit.command("sweep" if kind == "a sweep" else "train", file, status=2).output
    assert "would be lost with this KubeRay pod" in " ".join(refusal.split())
    assert not Path("runs").exists()
    for lasting in "s3://bucket/run", str(project / "volume"):
        assert resolve_output_dir(lasting) == lasting
