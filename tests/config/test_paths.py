from pathlib import Path

from tests import kit


def test_a_jobs_relative_output_dir_outlasts_its_working_directory(project, tmp_path, monkeypatch):
    copy = tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_0"
    copy.mkdir(parents=True)
    monkeypatch.chdir(copy)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    printed = kit.command("train", project / "offline.yaml", "output_dir=runs/a").stdout
    assert f"The run's folder is {Path.home()}/ray-rlhf/runs/a\n" in printed
    assert (Path.home() / "ray-rlhf/runs/a/adapter").is_dir() and not list(copy.iterdir())
