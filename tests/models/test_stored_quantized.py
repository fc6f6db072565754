"""Checkpoints that are stored quantised, against transformers' own reading of them."""

import json
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import ray_rlhf
from ray_rlhf.config.to_specs import model_spec
from ray_rlhf.kernels.packed_matmul import packed_matmul
from ray_rlhf.models.loading import sharding
from ray_rlhf.models.loading.base import base_skeleton, load_base, open_base, run_base
from ray_rlhf.models.loading.lazy import LazyTensor, read
from ray_rlhf.models.sizes import ModelSizes
from tests import kit, tiny
from tests import stored_quantized as stored
from tests.models.test_experts import mixture
from tests.stored_quantized import NF4_OPTIONS

SAMPLES = [kit.sample([5, 6, 7], [8, 9, 10]), kit.sample([20], [21, 22])]
DOUBLE = NF4_OPTIONS | dict(bnb_4bit_use_double_quant=True)
CASES = {  # the architecture, what writes it, and that function's options
    "nf4": ("gpt2", stored.in_bitsandbytes, NF4_OPTIONS),
    "double": (
        "llama",
        stored.in_bitsandbytes,
        DOUBLE | dict(llm_int8_skip_modules=["lm_head", "model.layers.1.mlp"]),
    ),
    "fp4": ("llama", stored.in_bitsandbytes, dict(load_in_4bit=True)),
    "int8": ("llama", stored.in_bitsandbytes, dict(load_in_8bit=True)),
    "fp8 blocks": ("qwen3_moe", stored.in_fp8, dict(block=[8, 4])),
    "fp8 tensors": ("llama", stored.in_fp8, dict(block=None)),
    "mxfp4": ("gpt_oss", stored.in_mxfp4, {}),
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Each case's folder, and the plain model that transformers makes of it."""
    found = {}
    for case, (architecture, write, options) in CASES.items():
        folder = tmp_path_factory.mktemp("stored")
        if architecture in tiny.ARCHITECTURES:
            plain = tiny.language_model(folder / "plain", architecture)
        else:
            plain = mixture(folder / "plain", architecture, intermediate_size=64)
        found[case] = str(folder / "model"), write(plain, folder / "model", **options).eval()
    return found


def held_bytes(model):
    codes = [layer.quantized for layer in model.modules() if hasattr(layer, "quantized")]
    plain = sum(tensor.nbytes for tensor in model.parameters() if all(tensor.stride()))
    return plain + sum(weight.codes.nbytes + weight.scales[0].nbytes for weight in codes)


@pytest.mark.parametrize("case", CASES)
def test_it_streams_and_computes_as_transformers_does_in_the_memory_planned(checkpoints, case):
    name, theirs = checkpoints[case]
    lazy = open_base(kit.settings(name).model).model
    assert all(isinstance(tensor, LazyTensor) for tensor in lazy.parameters() if tensor.dim() > 1)
    expected = kit.plain_logprobs(theirs, SAMPLES)
    for lora in "lora.rank=2", "lora=null":
        policy = kit.policy(kit.settings(name, lora))
        kit.assert_close(policy(kit.tokens(SAMPLES)).logprobs, expected)
    held = {}
    for kind, frozen in ("none", True), ("none", False), ("nf4", True), ("int8", True):
        settings = kit.settings(name, f"model.quantization={kind}").model
        held[kind, frozen] = held_bytes(load_base(settings, frozen=frozen).model)
        planned = ModelSizes(base_skeleton(settings).model, frozen).weights(settings, 4)
        assert planned == pytest.approx(held[kind, frozen], rel=0.04 if kind == "int8" else 0.025)
    keeps_codes = CASES[case][1] is stored.in_bitsandbytes
    assert (held["none", True] < held["none", False]) == keeps_codes


@pytest.mark.parametrize(
    ("case", "given"),
    [
        ("nf4", ["model.quantization=nf4", "learner.zero_stage=3", "rollout.workers=1"]),
        ("fp4", []),
        ("fp8 blocks", ["learner.zero_stage=3", "rollout.workers=1"]),
        ("mxfp4", []),
    ],
)
def test_it_samples_trains_and_exports_a_plain_model(project, checkpoints, case, given):
    name, theirs = checkpoints[case]
    own = [f"model.name={name}", "train.steps=1", "data.eval=null", "cluster.inline=true", *given]
    run = ray_rlhf.train("tiny.yaml", own)
    (metrics,) = kit.json_lines(run / "metrics.jsonl")
    assert metrics["grad_norm"] > 0 and metrics["policy/logprob_gap"] < 1e-4
    kit.command("export", run, "out", "--dtype", "float32")
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())
    before = kit.plain_logprobs(theirs, SAMPLES)
    adapted = peft.PeftModel.from_pretrained(deepcopy(theirs), run / "adapter")
    expected = kit.plain_logprobs(adapted, SAMPLES)
    assert not torch.allclose(expected, before, atol=1e-3)
    kit.assert_close(kit.plain_logprobs(tiny.plain("out"), SAMPLES), expected)


def test_fp4_has_a_plain_models_gradient_and_suits_the_gpus_kernel(checkpoints):
    layer = load_base(kit.settings(checkpoints["fp4"][0]).model).model.model.layers[0].mlp.up_proj
    x, weight = torch.randn(3, 32, requires_grad=True), layer.quantized
    plain = checkpoints["fp4"][1].model.layers[0].mlp.up_proj(x)
    kit.assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (layer(x), plain)))
    arguments = weight.codes, weight.scales, weight.shape, False, None, None
    kit.assert_close(packed_matmul(x.detach(), *arguments), plain)


@pytest.mark.parametrize("case", ["int8", "fp8 tensors"])
def test_a_rank_holds_only_its_own_matrices(checkpoints, monkeypatch, case):
    config, held = kit.settings(checkpoints[case][0], "learner.zero_stage=3"), []
    for rank in range(3):
        group = dict(is_initialized=lambda: True, get_rank=rank.__int__, get_world_size=lambda: 3)
        monkeypatch.setattr(sharding, "dist", SimpleNamespace(**group))
        blocks = run_base(model_spec(config), True).shards.matrices
        held.append([bool(own.buffer.untyped_storage().nbytes()) for b in blocks for own in b])
    assert [sum(ranks) for ranks in zip(*held, strict=True)] == [1] * 3 * 7


def test_fp8_may_end_in_partial_blocks_and_is_refused_without_scales(tmp_path):
    name = tiny.language_model(tmp_path, "llama")
    stored.declare(name, quant_method="fp8", weight_block_size=[32, 20])
    key, tensors = "model.layers.0.mlp.up_proj.weight", load_file(tmp_path / "model.safetensors")
    tensors[key] = torch.ones(48, 32).to(torch.float8_e4m3fn)
    scales = {f"{key}_scale_inv": torch.tensor([[1.0, 2], [3, 4]])}
    save_file(tensors | scales, tmp_path / "model.safetensors")
    matrix = read(open_base(kit.settings(name).model).model.get_parameter(key))
    assert matrix[31:33, 19:21].tolist() == [[1, 2], [3, 4]]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ray_rlhf.InputError, match=f"{key} in a layout of FP8"):
        open_base(kit.settings(name).model)


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors"])
def test_other_formats_are_refused_by_name(project, method):
    stored.declare(tiny.language_model(project / "other", "llama"), quant_method=method)
    for command in "plan", "train":
        refusal = kit.command(command, "tiny.yaml", "model.name=other", status=2).stderr
        assert f"stored quantised by {method}" in " ".join(refusal.split())
