"""Mixtures with fused experts: quantised, adapted, and in PEFT's format."""

import json
import re

import peft
import pytest
import torch
import transformers as hf

import ray_rlhf
from ray_rlhf.config import migrations
from ray_rlhf.models.loading.base import load_base, merged_base
from ray_rlhf.models.loading.pretrained import save_model
from ray_rlhf.models.loading.saving import save_result
from tests import kit, tiny

SIZES = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
SIZES |= dict(head_dim=8, intermediate_size=48, num_experts_per_tok=2, initializer_range=0.2)
MIXTURES = {  # the second has biases, and stores its matrices transposed
    "qwen3_moe": dict(num_experts=4, moe_intermediate_size=24),
    "gpt_oss": dict(num_local_experts=4, sliding_window=4),
}


def mixture(folder, architecture, **changes):
    tokens = dict(vocab_size=tiny.VOCABULARY, eos_token_id=tiny.END)
    sizes = SIZES | MIXTURES[architecture] | changes
    config = hf.AutoConfig.for_model(architecture, **sizes, **tokens)
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.named_parameters():
        if name.endswith("_bias"):
            tensor.data.normal_(std=0.2)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("architecture", MIXTURES)
def test_adapted_experts_give_pefts_logprobs_and_gradients(tmp_path, architecture):
    name = mixture(tmp_path / "base", architecture)
    config = kit.settings(name, "lora.expert_rank=3", "model.num_layers_unfrozen=1")
    policy = kit.policy(config)
    kit.disturb(policy)
    samples = kit.draw(kit.sampler(config), policy)
    save_result(policy, tmp_path)
    model = tiny.plain(name, tmp_path).requires_grad_(True)

    found, expected = policy(kit.tokens(samples)).logprobs, kit.plain_logprobs(model, samples)
    kit.assert_close(found, expected)
    kit.assert_close(kit.sampled_logprobs(samples), expected)
    (found.mean() + expected.mean()).backward()
    own = policy.adapters["policy"]["model.layers.1.mlp.experts.down_proj"].lora_A.grad
    theirs = model.base_model.model.model.layers[1].mlp.experts.lora_A.default.weight.grad
    assert own.shape[:2] == (4, 3) and own.any()
    kit.assert_close(own.flatten(0, 1), theirs)


@pytest.mark.parametrize("targets", [["down_proj"], ["gate_up_proj", "down_proj"]])
def test_a_run_starts_from_pefts_own_adapter_of_experts(tmp_path, targets):
    name = mixture(tmp_path / "base", "qwen3_moe")
    lora = dict(r=2, target_modules=["q_proj"], init_lora_weights=False)
    parameters = [f"experts.{target}" for target in targets]
    model = peft.get_peft_model(
        tiny.plain(name), peft.LoraConfig(target_parameters=parameters, **lora)
    )
    model.save_pretrained(tmp_path / "start")
    config = kit.settings(name, f"model.adapter={tmp_path}/start", "lora.expert_rank=2")
    policy, samples = kit.policy(config), [kit.sample([5, 6, 7], [8, 9, 10])]
    kit.disturb(policy)
    save_result(policy, tmp_path)
    for reference, plain in ((True, model), (False, tiny.plain(name, tmp_path))):
        found = policy(kit.tokens(samples), reference=reference).logprobs
        kit.assert_close(found, kit.plain_logprobs(plain, samples))


@pytest.mark.parametrize(("architecture", "kind"), [("qwen3_moe", "nf4"), ("gpt_oss", "int8")])
def test_quantised_experts_train_and_are_exported(project, capsys, architecture, kind):
    own = [f"model.name={mixture(project / 'moe', architecture)}", f"model.quantization={kind}"]
    own += ["lora.expert_rank=2", "train.learning_rate=1e-2", "cluster.inline=true"]
    run = ray_rlhf.train("tiny.yaml", own)
    assert f"experts are quantised to {kind}, and adapted at rank 2" in capsys.readouterr().out
    assert kit.json_lines(run / "metrics.jsonl")[-1]["policy/logprob_gap"] < 1e-4
    model = load_base(ray_rlhf.load_config(run / "config.yaml").model).model
    experts = model.model.layers[0].mlp.experts
    assert experts.down_proj.weight.untyped_storage().nbytes() == 4

    kit.command("export", run, "merged")
    last = kit.json_lines(run / "eval_samples.jsonl")[-1]
    sample = kit.sample(last["prompt_ids"], last["response_ids"])
    found = kit.plain_logprobs(tiny.plain("merged"), [sample]).sum().item()
    assert found == pytest.approx(last["logprob"], abs=1e-3)


def test_the_gradient_passes_through_quantised_experts(tmp_path):
    config = kit.settings(mixture(tmp_path / "base", "gpt_oss"), "model.quantization=nf4")
    save_model(merged_base(config.model).model, tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    gradients = []
    for one in (config, kit.settings(str(tmp_path))):
        kit.disturb(policy := kit.policy(one))
        policy(kit.tokens([kit.sample([5, 6, 7], [8, 9, 10])])).logprobs.sum().backward()
        gradients.append(
            torch.cat([tensor.grad.flatten() for tensor in policy.trainable["policy"].values()])
        )
    kit.assert_close(*gradients, within=1e-3)


def test_a_run_says_that_the_experts_are_frozen(project):
    own = "tiny.yaml", f"model.name={mixture(project / 'moe', 'qwen3_moe')}"
    assert "not quantised, and frozen; lora.expert_rank" in kit.command("plan", *own).stdout
    refusal = kit.command("plan", "tiny.yaml", "lora.expert_rank=2", status=2).stderr
    assert "no fused experts" in refusal


def test_a_run_from_before_experts_were_quantised_keeps_them_whole(project):
    own = [f"model.name={mixture(project / 'moe', 'qwen3_moe')}", "model.quantization=nf4"]
    whole = [*own, "model.quantize_experts=false"]
    unbroken = ray_rlhf.train("offline.yaml", [*whole, "output_dir=unbroken"])
    run = ray_rlhf.train("offline.yaml", [*whole, "train.steps=1"])
    path = run / "config.yaml"
    path.write_text(re.sub(".*quantize_experts.*\n", "", path.read_text()))
    former = {"settings": {"model.quantization": "nf4"}, "reward_code": None}
    assert migrations.record(former)["model.quantize_experts"] is False

    scored = json.loads(kit.command("eval", run, "--json").stdout)["eval/loss"]
    assert scored == pytest.approx(kit.json_lines(run / "metrics.jsonl")[-1]["eval/loss"], abs=1e-5)
    ray_rlhf.train("offline.yaml", [*own, "train.steps=2"])
    kit.assert_same_run(ray_rlhf.train("offline.yaml", own), unbroken)
