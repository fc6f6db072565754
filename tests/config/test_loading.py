import random
from pathlib import Path

import pytest
import yaml

from ray_rlhf import InputError, load_config
from ray_rlhf.config.loading import RECIPES
from ray_rlhf.config.paths import check_paths
from ray_rlhf.config.stages import load_one
from ray_rlhf.sweeps.checks import check_space
from ray_rlhf.sweeps.settings import load_sweep
from tests import kit

LEAST = {"model": {"name": "org/model"}, "algorithm": {"name": "grpo"}}


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.glob("*.yaml")))
def test_recipes_load_by_name_and_leave_the_dtype_to_the_hardware(recipe):
    if recipe.startswith("sweep"):
        sweep = load_sweep(recipe)
        config = check_space(sweep.settings.space, sweep.config)[0]
        config.output_dir = sweep.settings.output_dir
    else:
        config = load_one(recipe, [], stage=None)
    check_paths(config)
    assert f"runs/{recipe}" in config.output_dir and config.model.dtype == "auto"


def test_the_recipes_prompts_are_held_out():
    train, held_out = (
        {row["prompt"] for row in kit.json_lines(RECIPES / "data" / f"prompts_{name}.jsonl")}
        for name in ("train", "eval")
    )
    assert train and held_out and not train & held_out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lora.rnak=4", "lora: unknown setting 'rnak'; did you mean 'rank'?"),
        ("lora.rank=0", "lora.rank: should be greater than or equal to 1, not 0"),
        ("lora.rank=true", "lora.rank: should be a number"),
        ("lora=4", "lora: should be a group of settings, not 4"),
        ("algorithm.name=gpro", "algorithm.name: 'gpro' is unknown; did you mean 'grpo'?"),
        ("algorithm.lam=0.9", "unknown setting 'lam'"),
        ("train.learning_rate=fast", "train.learning_rate: should be a valid number or 'auto'"),
        ("train.learning_rate=.nan", "train.learning_rate: should be a finite number"),
        ("train.batch_size=20", "multiple of rollout.samples_per_prompt (8)"),
        ("rollout.samples_per_prompt=1", "should be at least 2"),
        ("algorithm={name: ppo, kl_coef: 0, kl_target: 6}", "a kl_coef of 0 would stay 0"),
        ("algorithm={name: distill, teacher: a/b, kl_target: 6}", "set kl_coef above 0"),
        ("rewards.0.type=http", "rewards.0.url: is required"),
        ("rewards.3.weight=1", "rewards is a list of 0"),
        ("model.name.x=1", "model.name is a single value"),
        ("data.prompt_template={", "should name columns"),
        ("seed", "write dotted.key=value"),
    ],
)
def test_a_wrong_setting_is_named(override, message):
    with pytest.raises(InputError) as raised:
        load_config(LEAST, [override])
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("- a\n", "should hold settings"),
        ("seed: 1\nseed: 2\n", "line 2: not valid YAML: 'seed' is set twice"),
        ("model:\n\tname: x\n", "line 2: not valid YAML"),
        ("seed: !!python/object/apply:os.getpid []\n", "not valid YAML"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=f"bad.yaml.*{message}"):
        load_config(tmp_path / "bad.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_write_it(tmp_path, encoding):
    text = (
        "model: {name: org/model}\r\nalgorithm: {name: ppo}\r\neval:\r\n"
        "train: {learning_rate: 1e-4}\r\nrollout: {stop: [No, é]}\r\n"
    )
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    config = load_config(tmp_path / "mine.yaml")
    assert (config.train.learning_rate, config.rollout.stop) == (1e-4, ["No", "é"])


def test_paths_are_relative_to_where_they_are_written(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config("project/tiny.yaml", ["data.eval=other.jsonl", "rewards.0.weight=2"])
    assert Path(config.data.train.path) == project / "prompts.jsonl"
    assert Path(config.data.eval.path) == tmp_path / "other.jsonl"
    assert (config.rewards[0].path, config.rewards[0].weight) == (f"{project}/mine.py:vowels", 2)
    assert config.output_dir == "runs/tiny"


@pytest.mark.parametrize("seed", range(10))
def test_any_text_survives_an_override_and_a_saved_config(tmp_path, seed):
    rng = random.Random(seed)
    pieces = [*"{}[]:=#'\", \né-", "no", "1e3", "null ", "2026-01-01"]
    text = "".join(rng.choices(pieces, k=rng.randint(1, 6)))
    config = load_config(LEAST, [f"data.system_prompt={text}"])
    assert config.data.system_prompt == text
    (tmp_path / "saved.yaml").write_text(yaml.safe_dump(config.model_dump()))
    assert load_config(tmp_path / "saved.yaml") == config


@pytest.mark.parametrize("seed", range(10))
def test_any_override_gives_settings_or_a_message(seed):
    rng = random.Random(seed)
    keys = ["model", "name", "lora", "rewards", "0", "type", "data", "train", "algorithm", "path"]
    values = ["", "null", "1", "[]", "[1]", "{}", "{1: 2}", "math", "x", "[{type: []}]", "*", "~a/"]
    for _ in range(100):
        override = f"{'.'.join(rng.choices(keys, k=rng.randint(1, 3)))}={rng.choice(values)}"
        try:
            assert load_config(LEAST, [override]).algorithm.name == "grpo"
        except InputError as error:
            assert str(error)


def test_auto_follows_the_algorithm():
    ppo, grpo = kit.settings(), kit.settings("none", "algorithm.name=grpo")
    assert (ppo.algorithm.epochs, ppo.rollout.samples_per_prompt) == (4, 1)
    assert (grpo.algorithm.epochs, grpo.rollout.samples_per_prompt) == (1, 8)
    assert kit.settings(train={"epochs": 3, "batch_size": 5}).train.steps == 5  # of 8 rows


@pytest.mark.parametrize(
    ("reach", "overrides", "rate"),
    [
        (768 * 2, [], 2e-3),
        (4096 * 32, [], 2.3e-5),
        (32, [], 3e-3),
        (768 * 2, ["lora.rank=64"], 2e-3),
        (768 * 2, ["lora.rank=16", "lora.scaling=rsqrt"], 4.9e-4),
        (768 * 2, ["algorithm.name=dpo"], 1e-4),
        (768 * 2, ["lora=null"], 1e-5),
    ],
)
def test_the_auto_rate_follows_method_and_size(reach, overrides, rate):
    config = kit.settings("none", "train.learning_rate=auto", *overrides, trained_width=reach)
    assert config.train.learning_rate == rate


@pytest.mark.parametrize(("line", "is_on"), [("lora:\n#  rank: 4", True), ("lora: null", False)])
def test_only_an_explicit_null_turns_lora_off(tmp_path, line, is_on):
    (path := tmp_path / "a.yaml").write_text(
        f"model: {{name: a/b}}\n{line}\nalgorithm: {{name: sft}}"
    )
    assert bool(load_config(path).lora) == is_on
