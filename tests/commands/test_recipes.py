from ray_rlhf import load_config
from ray_rlhf.config.loading import recipe_files
from ray_rlhf.config.paths import check_paths
from tests import kit


def test_each_is_listed_with_what_it_does():
    lines = [line.split(maxsplit=1) for line in kit.command("recipes").stdout.splitlines()]
    assert [name for name, _ in lines] == list(recipe_files())


def test_a_copy_has_its_data_and_is_never_overwritten(tmp_path):
    kit.command("recipes", "demo", tmp_path)
    check_paths(config := load_config(tmp_path / "demo.yaml"))
    assert config.data.eval.path.startswith(str(tmp_path))
    kit.command("recipes", "ppo_sentiment", tmp_path)  # which shares that data
    (tmp_path / "demo.yaml").write_text("mine")
    assert "exists" in kit.command("recipes", "demo", tmp_path, status=2).stderr
    assert (tmp_path / "demo.yaml").read_text() == "mine"
    assert "did you mean 'demo'" in kit.command("recipes", "dem", status=2).stderr
