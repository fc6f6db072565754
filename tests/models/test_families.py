"""Hybrids, state-space models, mixtures with special routers, and multimodal checkpoints."""

import json
from functools import cache

import pytest
import torch
import transformers as hf

from ray_rlhf import InputError
from ray_rlhf.config.to_specs import adapter_spec
from ray_rlhf.core import notices
from ray_rlhf.models.adapter_model import AdapterModel
from ray_rlhf.models.loading.base import base_skeleton
from ray_rlhf.models.loading.saving import save_result
from ray_rlhf.models.modules import (
    branch_blocks,
    count_parameters,
    decoder_blocks,
    quantizable,
    target_layers,
    unused_modules,
)
from ray_rlhf.planning.plan import peft_notes
from ray_rlhf.rollout.padded_batch import Caching, caching_of
from ray_rlhf.training.state import State
from tests import kit, tiny
from tests.agreement import check_commands, check_training
from tests.shrinking import shrunk_model


@pytest.fixture(scope="module")
def shrunk(tmp_path_factory):
    return cache(lambda name: shrunk_model(tmp_path_factory.mktemp(name), name))


def leaves(names):
    return {name.rpartition(".")[2] for name in names}


def skeleton(architecture, auto_class=hf.AutoModelForCausalLM, **changes):
    """Of the default config, which is a full-size model's."""
    with torch.device("meta"):
        return auto_class.from_config(hf.AutoConfig.for_model(architecture, **changes))


@pytest.mark.parametrize(
    ("architecture", "left_out", "overrides"),
    [
        ("llama4_text", {"router"}, []),
        ("phimoe", {"router"}, ["model.quantization=nf4"]),
        ("t5gemma", set(), ["model.num_layers_unfrozen=1"]),
        ("mamba", {"dt_proj", "x_proj", "out_proj"}, ["lora.targets=[in_proj]"]),
        ("mamba", {"dt_proj", "out_proj"}, ["model.quantization=nf4"]),
        ("falcon_mamba", {"dt_proj", "out_proj"}, []),
        ("jamba", {"dt_proj"}, ["model.num_layers_unfrozen=2"]),
        ("falcon_h1", {"out_proj"}, []),
        ("nemotron_h", {"out_proj"}, []),
        ("mamba2", {"out_proj"}, []),
        ("mistral3", set(), ["model.num_layers_unfrozen=1"]),
        ("qwen2_5_vl", set(), []),
        ("qwen3_vl", set(), []),
        ("qwen3_5", set(), []),
    ],
)
def test_it_trains_and_peft_agrees(shrunk, tmp_path, architecture, left_out, overrides):
    policy = check_training(shrunk(architecture), tmp_path, *overrides).policy
    modules = (one for block in policy.branch for one in block.named_modules())
    linears = leaves(name for name, one in modules if isinstance(one, torch.nn.Linear))
    assert linears - {"base"} == left_out
    fallbacks = policy.backbone.fallbacks
    assert fallbacks.keys() <= {"packing", "plain head"}
    assert set(notices.take()) == {fallback.message for fallback in fallbacks.values()}


def test_a_multimodal_run_is_exported_in_its_own_class(shrunk, tmp_path):
    check_commands(shrunk("qwen3_5"), tmp_path)
    config = json.loads((tmp_path / "export/config.json").read_text())
    assert config["architectures"] == ["Qwen3_5ForConditionalGeneration"]


@pytest.mark.parametrize(
    ("architecture", "layer", "reason"),
    [("mamba", "dt_proj", "reads its weight"), ("phimoe", "router", "more than multiply")],
)
def test_a_skeleton_shows_which_layers_to_leave_alone(architecture, layer, reason):
    model = skeleton(architecture, num_hidden_layers=2)
    assert quantizable(model) and layer not in leaves(quantizable(model))
    with pytest.raises(InputError, match=f"'{layer}' matches .*cannot be adapted.*{reason}"):
        target_layers(branch_blocks(model, -1), [layer])


def test_a_tower_is_unused_even_if_it_is_the_larger_part():
    text = dict(num_hidden_layers=1, hidden_size=64, intermediate_size=64, model_type="mistral")
    model = skeleton("mistral3", hf.AutoModelForImageTextToText, text_config=text)
    unused = unused_modules(model)
    assert list(unused) == ["model.vision_tower", "model.multi_modal_projector"]
    assert count_parameters(unused["model.vision_tower"]) > count_parameters(model) / 2
    assert decoder_blocks(model) is model.model.language_model.layers
    assert all(".language_model." in name for name in quantizable(model))


def test_experts_that_the_trace_routes_no_token_to_are_still_adapted():
    sizes = dict(num_decoder_layers=2, num_sparse_decoder_layers=1, num_experts=16)
    model = skeleton("switch_transformers", hf.AutoModelForSeq2SeqLM, num_layers=2, **sizes)
    adapted = target_layers(branch_blocks(model, 1), ["wi"])
    assert len(adapted) == 16


@pytest.mark.parametrize(
    ("architecture", "caching"),
    [
        ("roberta", Caching.EQUAL_LENGTHS),
        ("rwkv", Caching.SINGLE_ROWS),
        ("openai-gpt", Caching.NONE),
    ],
)
def test_a_cache_that_cannot_serve_a_padded_batch_is_avoided(
    shrunk, tmp_path, architecture, caching
):
    sampler = check_training(shrunk(architecture), tmp_path, "model.num_layers_unfrozen=1")
    assert caching_of(sampler.backbone) is caching
    assert "as its cache" in notices.take()[-1]


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [("xlnet", "not causal"), ("prophetnet", "fails on a few tokens"), ("reformer", "no gradient")],
)
def test_a_model_that_fails_the_probe_is_refused(shrunk, architecture, reason):
    with pytest.raises(InputError, match=f"cannot serve as a language model, as .*{reason}"):
        kit.policy(kit.settings(shrunk(architecture)))


def test_only_a_stored_run_may_name_a_target_that_peft_cannot_load(shrunk, tmp_path):
    config = kit.settings(shrunk("mamba2"), "lora.targets=[out_proj]", f"output_dir={tmp_path}")
    model = AdapterModel(base_skeleton(config.model), adapter_spec(config), True)
    with pytest.raises(InputError, match=r"'out_proj' matches .* PEFT cannot load"):
        peft_notes(model, config)
    (tmp_path / "config.yaml").touch()
    assert "needs `export`" in peft_notes(model, config)[0]


@torch.no_grad()
def test_a_checkpoint_keeps_the_layers_that_an_earlier_release_trained(shrunk):
    name, samples = shrunk("mamba2"), kit.tokens([kit.sample([5, 6], [7, 8])])
    earlier = kit.policy(kit.settings(name, "lora.targets=[in_proj, out_proj]"))
    kit.disturb(earlier)
    state = State(1)
    state.put("weights/policy", earlier.trainable["policy"])
    policy = kit.policy(kit.settings(name))

    state.fit_to(policy)
    policy.set_weights(state.get("weights/policy"))
    assert policy.trainable["policy"].keys() == earlier.trainable["policy"].keys()
    assert all(tensor.requires_grad for tensor in policy.trained())
    kit.assert_close(policy(samples).logprobs, earlier(samples).logprobs)


@torch.no_grad()
def test_the_names_of_a_text_only_class_fit_the_multimodal_one(shrunk, tmp_path):
    """Earlier releases loaded such a checkpoint with `AutoModelForCausalLM`."""
    name, text = shrunk("qwen3_5"), tmp_path / "text"
    hf.AutoModelForCausalLM.from_pretrained(name).save_pretrained(text)
    tiny.tokenizer().save_pretrained(text)
    earlier, policy = (kit.policy(kit.settings(str(one))) for one in (text, name))
    kit.disturb(earlier)
    save_result(earlier, tmp_path / "adapter")
    state = State(1)
    state.put("exp_avg/policy", earlier.trainable["policy"])
    assert policy.trainable["policy"].keys().isdisjoint(earlier.trainable["policy"])

    state.fit_to(policy)
    assert state.get("exp_avg/policy").keys() == policy.trainable["policy"].keys()
    samples = kit.draw(kit.sampler(kit.settings(name, f"model.adapter={tmp_path / 'adapter'}")))
    kit.assert_close(kit.sampled_logprobs(samples), earlier(kit.tokens(samples)).logprobs)
