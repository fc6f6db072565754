import json
import random
import re
from pathlib import Path

import pytest
import yaml

from ray_rlhf import InputError, load_config
from ray_rlhf.config.documents import to_yaml
from ray_rlhf.config.loading import read_raw
from ray_rlhf.config.stages import load_stages
from ray_rlhf.sweeps.settings import load_sweep

LEAST = "model: {name: org/model}\nalgorithm: {name: grpo}\n"
REWARD = "rewards: [{type: function, path: 'a:b', args: %s}]\n"
SPELLINGS = ["0123456", "12:30", "1.10", "1e3", "1_000", "0x1F", "+1", ".inf", "no", "True", "="]
SPELLINGS += ["2026-01-01", "0o17", "089", "-.5", "<<", "-_"]


def written(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text)
    return tmp_path / "mine.yaml"


@pytest.mark.parametrize("text", SPELLINGS)
def test_text_keeps_its_spelling_in_files_overrides_pipelines_and_sweeps(tmp_path, text):
    model, stop = f"model: {{name: a/b, revision: {text}}}", f"rollout: {{stop: [{text}, x]}}"
    overrides = [f"model.revision={text}", f"rollout.stop=[{text}, x]"]
    configs = [
        load_config(written(tmp_path, f"{model}\n{stop}\nalgorithm: {{name: grpo}}")),
        load_config(written(tmp_path, LEAST), overrides),
    ]
    pipeline = read_raw(written(tmp_path, f"{LEAST}stages: {{01: {{{model}, {stop}}}, b: {{}}}}"))
    first, second = load_stages(pipeline, [f"stages.b.{override}" for override in overrides])
    configs += [first.config, second.config]
    base = "base: {model: {name: a/b}, algorithm: {name: grpo}}\n"
    seeds = "space: {seed: {choice: [1]}}"
    space = f"model.revision: {{choice: [{text}]}}, rollout.stop: {{choice: [[{text}, x]]}}"
    for sweep, given in (
        (f"base: {{{model}, {stop}, algorithm: {{name: grpo}}}}\n{seeds}", []),
        (f"{base}settings: {{model.revision: {text}, {stop}}}\n{seeds}", []),
        (f"{base}space: {{{space}}}", []),
        (base + seeds, [overrides[0], f"space.rollout.stop={{choice: [[{text}, x]]}}"]),
    ):
        loaded = load_sweep(written(tmp_path, sweep), given)
        point = {name: span.choice[0] for name, span in loaded.settings.space.items()}
        configs.append(loaded.config(point))
    assert first.name == "01"
    for config in configs:
        assert (config.model.revision, config.rollout.stop) == (text, [text, "x"])


def test_other_values_are_yaml_1_2(tmp_path):
    args = "{a: 010, b: 12:30, c: 1e-4, d: no, e: 2026-01-01, f: {7: true}, g: 1.10, h: ~}"
    config = load_config(written(tmp_path, f"{LEAST}seed: 010\n{REWARD % args}"))
    wanted = {"a": 10, "b": "12:30", "c": 1e-4, "d": "no", "e": "2026-01-01", "f": {7: True}}
    assert config.seed == 10 and config.rewards[0].args == wanted | {"g": 1.1, "h": None}


@pytest.mark.parametrize("setting", ["model.adapter", "train.keep_best", "data.eval"])
def test_false_is_not_taken_for_the_name_of_something_optional(tmp_path, setting):
    with pytest.raises(InputError, match=f"{setting}: should be"):
        load_config(written(tmp_path, LEAST), [f"{setting}=false"])


def test_an_alias_is_a_copy_of_the_type_that_its_place_needs(tmp_path):
    text = (
        "algorithm: {name: grpo}\nseed: &n 010\nmodel: {name: a/b, revision: *n}\nrewards:\n"
        "- &first {type: math, id: a, weight: 2}\n- {<<: *first, id: b}\n- *first\n"
    )
    config = load_config(written(tmp_path, text), ["rewards.2.id=c"])
    assert (config.seed, config.model.revision) == (10, "010")
    assert [(reward.id, reward.weight) for reward in config.rewards] == [(n, 2) for n in "abc"]


NESTED = ", ".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, 9))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (f"{{a0: &a0 x, {NESTED}}}", "limit of 20,000 values"),
        ("&a [*a]", "limit of 100 levels"),
        ("[" * 200 + "]" * 200, "limit of 100 levels"),
        ("{a: !!int x}", "line 3: .*'x' is no int"),
        ("{a: !!binary eA==}", "line 3: .*tag"),
        ("{<<: 1}", "line 3: .*groups of settings"),
        ("{{a}}", "line 3: .*in quotes"),
    ],
    ids=range(7),
)
def test_what_cannot_be_settings_is_refused_by_name(tmp_path, args, message):
    with pytest.raises(InputError, match=f"mine.yaml.*{message}"):
        load_config(written(tmp_path, LEAST + REWARD % args))


def random_values(seed):
    rng = random.Random(seed)
    pieces = [*SPELLINGS, *"0189.e_-+ #:'\"\n\t\x85\u2028é😀yn~", "null", "a word " * 15]
    texts = ["".join(rng.choices(pieces, k=rng.randint(0, 3))) for _ in range(60)]
    numbers = [rng.uniform(-1, 1) * 10.0 ** rng.randint(-30, 30) for _ in range(10)]
    return [*SPELLINGS, *texts, *numbers, 1e-6, 1e20, 8, None, True]


@pytest.mark.parametrize("seed", range(5))
def test_written_settings_read_back_the_same_in_both_versions(tmp_path, seed):
    values = random_values(seed)
    args = {"values": values, "keys": dict.fromkeys(values, 1)}
    settings = {"rewards": [{"args": args}], "output_dir": "out"}
    text = to_yaml(settings)
    assert read_raw(written(tmp_path, text)) == yaml.safe_load(text) == settings


@pytest.mark.parametrize("seed", range(5))
def test_a_config_that_was_stored_as_yaml_1_1_reads_as_it_was_written(tmp_path, seed):
    stored = Path(__file__).parents[1] / "commands/format_1/run/config.yaml"
    values = [value for value in random_values(seed) if not is_exponent(value)]
    settings = yaml.safe_load(stored.read_text())
    settings["rewards"][0]["args"] = {"values": values}
    settings["model"]["revision"] = "1e3"
    header = stored.read_text().partition("\n")[0]
    body = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    config = load_config(written(tmp_path, f"{header}\n{body}"))
    assert config.rewards[0].args == yaml.safe_load(body)["rewards"][0]["args"]
    assert config.model.revision == "1e3"


def is_exponent(value):
    """Such text was stored without quotes, and has always been read as a number."""
    return isinstance(value, str) and re.fullmatch(r"[-+]?[\d.]+e[-+]?\d+", value)


def test_json_is_read_however_it_is_indented(tmp_path):
    settings = yaml.safe_load(LEAST) | {"rollout": {"stop": ["é😀/"]}}
    config = load_config(written(tmp_path, json.dumps(settings, indent="\t")))
    assert config.rollout.stop == ["é😀/"]
