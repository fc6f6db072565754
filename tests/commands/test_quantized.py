"""Whole runs on a quantised base."""

import json
import re
import shutil

import pytest
import torch

import ray_rlhf
from ray_rlhf.models.loading.base import merged_base
from ray_rlhf.models.loading.lazy import read, replace_tensors
from ray_rlhf.store.finished import open_run
from tests import kit, tiny

NF4 = ["model.quantization=nf4", "cluster.inline=true"]
SAMPLES = [kit.sample([5, 6, 7], list(range(8, 40)))]


def merged(settings):
    model = merged_base(settings).model
    replace_tensors(model, read)
    return model


def logged(run):
    """The last held-out sample, and the log-prob that the sampler gave it."""
    last = kit.json_lines(run / "eval_samples.jsonl")[-1]
    return [kit.sample(last["prompt_ids"], last["response_ids"])], last["logprob"]


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.quantization=int8", "algorithm.name=ppo", "learner.activations=recompute"],
        ["lora.init=loftq", "model.double_quantization=true", "learner.activations=compress"],
        [
            "lora.init=loftq",
            "lora.loftq_rounds=1",
            "algorithm.name=ppo",
            "algorithm.critic=separate",
        ],
        ["lora.init=calibrated", "lora.calibration_rows=1", "model.name=t5"],
    ],
)
def test_a_run_starts_at_kl_zero_and_exports_what_it_trained(project, overrides):
    tiny.language_model(project / "t5", "t5")
    run = ray_rlhf.train("tiny.yaml", [*NF4, *overrides])
    before, first, *_, last = kit.json_lines(run / "metrics.jsonl")
    assert before["eval/kl"] == 0 == first["kl/mean"] != last["kl/mean"]
    assert last["policy/logprob_gap"] < 1e-5
    scored = json.loads(kit.command("eval", run, "--json").stdout)
    assert scored["eval/kl"] == pytest.approx(last["eval/kl"], abs=1e-3)
    kit.command("export", run, "out")
    samples, logprob = logged(run)
    found = kit.plain_logprobs(tiny.plain("out"), samples).sum().item()
    assert found == pytest.approx(logprob, abs=1e-3)


@pytest.mark.parametrize("alpha", [8, 16, 64])
def test_loftq_has_less_error_than_plain_nf4_at_any_scale_after_reloading(project, gpt2, alpha):
    lora = f"lora={{rank: 16, alpha: {alpha}, init: loftq}}"
    still = "train.learning_rate=1e-12", "train.steps=1", "model.num_layers_unfrozen=-1"
    run = ray_rlhf.train("offline.yaml", [*NF4, lora, *still])
    config = json.loads((run / "adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["r"]) == (str(run / "base"), 16)
    exact = tiny.plain(gpt2).state_dict()
    rounded = merged(kit.settings(gpt2, NF4[0]).model).state_dict()
    corrected = tiny.plain(run / "base", run / "adapter").merge_and_unload().state_dict()
    for name in (name for name in exact if ".c_" in name and name.endswith("weight")):
        assert (corrected[name] - exact[name]).norm() < 0.6 * (rounded[name] - exact[name]).norm()


def test_calibration_brings_the_outputs_on_its_rows_nearer_than_loftq(project, gpt2):
    ids = torch.tensor([tiny.tokenizer().encode(kit.PROMPTS[1] + " good")])
    own = [*NF4, "train.steps=1", "model.num_layers_unfrozen=-1", "train.learning_rate=1e-12"]
    gaps = []
    for init in ("default", "loftq", "calibrated"):
        run = ray_rlhf.train(
            "offline.yaml", [*own, "lora.rank=16", f"lora.init={init}", f"output_dir={init}"]
        )
        model = merged(open_run(str(run)).model)
        gaps.append((model(ids).logits - tiny.plain(gpt2)(ids).logits).norm().item())
    assert gaps == sorted(gaps, reverse=True) and gaps[2] < 0.3 * gaps[0]


@pytest.mark.parametrize("method", ["sft", "dpo", "ilql", "reward_model"])
def test_a_corrected_and_compressed_run_resumes_exactly(project, method):
    own = [*NF4, "lora.init=loftq", "learner.activations=compress", "learner.compression=L2"]
    own.append(f"algorithm.name={method}")
    unbroken = ray_rlhf.train("offline.yaml", [*own, "output_dir=unbroken"])
    ray_rlhf.train("offline.yaml", [*own, "train.steps=2"])
    kit.assert_same_run(ray_rlhf.train("offline.yaml", own), unbroken)
    scored = json.loads(kit.command("eval", unbroken, "--json").stdout)
    last = kit.json_lines(unbroken / "metrics.jsonl")[-1]
    assert scored["eval/loss"] == pytest.approx(last["eval/loss"], abs=1e-4)


def test_a_base_with_no_error_gets_the_plain_start(project, gpt2):
    merged(kit.settings(gpt2, NF4[0]).model).save_pretrained("rounded")
    tiny.tokenizer().save_pretrained("rounded")
    plain, corrected = (
        ray_rlhf.train(
            "offline.yaml", [*NF4, "model.name=rounded", f"lora.init={n}", f"output_dir={n}"]
        )
        for n in ("default", "loftq")
    )
    kit.assert_same_run(corrected, plain, within=1e-5)


def test_a_later_run_starts_where_a_corrected_one_ended(project, capsys):
    own = [*NF4, "lora.init=loftq"]
    first = ray_rlhf.train("offline.yaml", own)
    second = ray_rlhf.train(
        "offline.yaml", [*own, f"model.adapter={first}/adapter", "output_dir=second"]
    )
    assert "lora.init: loftq is not used" in capsys.readouterr().out
    ended, began = (kit.json_lines(run / "metrics.jsonl") for run in (first, second))
    assert began[0]["eval/loss"] == pytest.approx(ended[-1]["eval/loss"], abs=1e-5)
    shutil.rmtree(first / "base")
    with pytest.raises(ray_rlhf.InputError, match="has lost the base/"):
        open_run(str(first))


@pytest.mark.parametrize("kind", ["none", "nf4"])
def test_a_published_loftq_model_loads_with_its_adapter(gpt2, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    merged(kit.settings(gpt2, NF4[0]).model).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    expected = kit.plain_logprobs(tiny.peft_adapter(tmp_path / "loftq_init", tmp_path), SAMPLES)
    policy = kit.policy(kit.settings(f"file://{tmp_path}", f"model.quantization={kind}"))
    for reference in (False, True):
        kit.assert_close(policy(kit.tokens(SAMPLES), reference=reference).logprobs, expected)


def test_a_reward_model_is_quantised_as_it_was_trained_or_as_asked(project):
    judge = ray_rlhf.train("offline.yaml", [*NF4, "algorithm.name=reward_model"])
    kinds = {"own": "null", "same": "nf4", "other": "int8"}
    listed = [
        f"{{type: model, name: {judge}, id: {n}, quantization: {k}}}" for n, k in kinds.items()
    ]
    run = ray_rlhf.train("tiny.yaml", [f"rewards=[{', '.join(listed)}]", NF4[1], "train.steps=1"])
    scores = kit.json_lines(run / "metrics.jsonl")[0]
    assert scores["eval/own"] == scores["eval/same"] != scores["eval/other"]


def test_a_sweep_over_starts_and_quantisations_equals_train(project):
    space = {"model.quantization": ["int8", "nf4"], "lora.init": ["loftq", "default", "calibrated"]}
    sweep = {"base": "offline.yaml", "search": "grid", "scheduler": "none"}
    folder = ray_rlhf.sweep(sweep | {"space": {k: {"choice": v} for k, v in space.items()}})
    for trial in sorted(folder.glob("trials/*"))[3:]:
        alone = ray_rlhf.train(trial / "config.yaml", [f"output_dir=alone/{trial.name}"])
        kit.assert_same_run(trial, alone, within=kit.CACHED)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("lora.init=loftq", "lora.init: loftq makes up for quantisation"),
        ("lora.init=calibrated", "needs model.quantization"),
        ("model.quantization=nf4 lora.init=loftq lora.rank=33", "lora.rank is 33"),
        ("model.quantization=fp4", "model.quantization: should be 'none', 'nf4' or 'int8'"),
        ("model.quantization=nf4 lora=null", "needs lora"),
        ("learner.compression=L3", "learner.compression: should be 'L1'"),
    ],
)
def test_bad_settings_are_refused_by_name(project, overrides, message):
    assert message in kit.command("train", "tiny.yaml", *overrides.split(), status=2).stderr


@pytest.mark.parametrize(
    ("recipe", "row"),
    [
        (
            "qlora_vicuna",
            {"conversations": [{"from": who, "value": "a"} for who in ("human", "gpt")]},
        ),
        ("qlora_orca", {"system_prompt": "be", "question": "what", "response": "good"}),
        ("qlora_text", {"text": "the film was good"}),
        ("loftq_gsm8k", {"question": "two and two", "answer": "so\n#### 4"}),
        ("grpo_7b", {"question": "two and two", "answer": "so\n#### 4"}),
    ],
)
def test_the_recipes_train_a_tiny_model(project, gpt2, recipe, row):
    small = [f"model.name={gpt2}", "lora.rank=4", "rollout.max_new_tokens=4", "train.batch_size=8"]
    small += ["train.steps=1", "cluster.inline=true"]
    other = json.loads(
        re.sub('"(a|what|the film was good|two and two)"', '"when"', json.dumps(row))
    )
    run = ray_rlhf.train(recipe, small, data=[row] * 2, eval_data=[other])
    last = kit.json_lines(run / "metrics.jsonl")[-1]
    assert last["grad_norm"] is not None and ("eval/accuracy" in last) == ("answer" in row)
