"""Quantised layers and experts in whole models: compiled, and on the simulated device."""

import sys
from collections import defaultdict
from types import ModuleType
from unittest.mock import patch

import pytest
import torch
from torch import nn

from ray_rlhf.config.model import ModelSettings
from ray_rlhf.core import notices
from ray_rlhf.kernels import packed_matmul
from ray_rlhf.models.experts import GroupedLinear
from ray_rlhf.models.quantization.layers import install
from ray_rlhf.models.quantization.weights import QuantizedWeight
from tests import cuda, kit, tiny
from tests.cuda import simulated_cuda
from tests.models.test_experts import mixture

INT8, NF4, ADAPTED = "model.quantization=int8", "model.quantization=nf4", "lora.expert_rank=3"
MODELS = {
    "int8": ("llama", INT8),
    "nf4": ("llama", NF4, "model.double_quantization=true"),
    "nf4 mixture": ("qwen3_moe", NF4, "model.double_quantization=false", ADAPTED),
    "int8 mixture": ("qwen3_moe", INT8),
    "plain mixture": ("qwen3_moe",),
}
PACKED = "ray_rlhf::packed_matmul"
WHOLE_BLOCKS = dict(hidden_size=64, head_dim=16, intermediate_size=64, num_hidden_layers=2)


def settings(folder, model, *more):
    architecture, *overrides = MODELS[model]
    if architecture == "llama":
        name = tiny.language_model(folder, architecture, **WHOLE_BLOCKS)
    else:
        name = mixture(folder, architecture, **WHOLE_BLOCKS, moe_intermediate_size=64)
    return kit.settings(name, "model.num_layers_unfrozen=-1", *overrides, *more)


def disturbed(config):
    kit.disturb(policy := kit.policy(config))
    return policy


def logprobs_and_gradients(policy, samples):
    logprobs = policy(kit.tokens(samples)).logprobs
    return logprobs, *torch.autograd.grad(logprobs.mean(), [*policy.trainable["policy"].values()])


def test_compiled_blocks_are_right_and_an_import_compiles_nothing_again(tmp_path, monkeypatch):
    model, graphs = "nf4 mixture", []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def without_inductor(function, real=torch.compile, **options):
        return real(function, backend=counting, fullgraph=options.get("fullgraph", False))

    eager = disturbed(settings(tmp_path, model))
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", without_inductor)
    config = settings(tmp_path, model, "rollout.compile=true", "learner.compile=true")
    learner, sampler = disturbed(config), kit.sampler(config)
    for prompts in kit.PROMPT_IDS, [[7] * 30, [8, 9]]:
        samples = kit.uncached(kit.draw(sampler, learner, prompts))
        found, expected = (logprobs_and_gradients(policy, samples) for policy in (learner, eager))
        kit.assert_close(kit.sampled_logprobs(samples), expected[0])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
        assert not notices.take()
        assert len(graphs) == 2  # the sampler's block and the learner's
        monkeypatch.setitem(sys.modules, f"imported_{len(prompts)}", ModuleType("imported"))


@pytest.mark.parametrize(
    ("model", "more"),
    [(model, ["rollout.compile=true"] if model == "int8 mixture" else []) for model in MODELS],
)
def test_a_graph_reads_each_weight_once_as_it_is_stored(tmp_path, monkeypatch, model, more):
    config, replayed = settings(tmp_path, model, *more), set()
    policy = disturbed(config)

    def replay(graph, usual=cuda._Graph.replay):
        replayed.add(graph)
        usual(graph)

    monkeypatch.setattr(cuda._Graph, "replay", replay)
    with simulated_cuda(), patch.object(torch.cuda, "get_device_capability", lambda *_: (8, 0)):
        sampler = kit.sampler(config)
        samples = kit.uncached(kit.draw(sampler, policy))
    assert not notices.take()
    kit.assert_close(kit.sampled_logprobs(samples), policy(kit.tokens(samples)).logprobs)

    (graph,), readers = replayed, defaultdict(list)
    for operation, arguments, _, _ in graph.operations:
        for tensor in () if operation.is_view else arguments:
            if isinstance(tensor, torch.Tensor):
                readers[tensor.data_ptr()].append(operation.name())
    assert not [name for names in readers.values() for name in names if "grouped_mm" in name]
    network, expected = sampler.policy.model, {}
    for layer in network.modules():
        if weight := vars(layer).get("quantized"):
            has_library_kernel = "nf4" in model and len(weight.shape) == 2
            expected[weight.codes] = "bitsandbytes::gemm_4bit" if has_library_kernel else PACKED
    for name, tensor in network.named_parameters():
        if ".experts." in name and tensor.is_contiguous() and "lora" not in name:
            expected[tensor] = PACKED  # experts that are not quantised
    assert len(expected) >= 4
    assert [readers[tensor.data_ptr()] for tensor in expected] == [
        [name] for name in expected.values()
    ]


def test_without_the_kernel_the_weights_are_unpacked(tmp_path, monkeypatch):
    def missing(*_):
        raise ModuleNotFoundError("No module named 'triton'")

    monkeypatch.setattr(packed_matmul.check, "verdicts", {})
    monkeypatch.setattr(packed_matmul.check, "compare", missing)
    config = settings(tmp_path, "int8 mixture")
    policy = disturbed(config)
    with simulated_cuda():
        samples = kit.uncached(kit.draw(kit.sampler(config), policy))
    assert sum("No module named 'triton'" in text for text in notices.take()) == 1
    kit.assert_close(kit.sampled_logprobs(samples), policy(kit.tokens(samples)).logprobs)


@pytest.mark.parametrize("shape", [(9728, 2560), (128, 1536, 2048)])
@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_few_rows_unpack_nothing_and_many_rows_unpack_once_and_save_nothing(kind, shape):
    with simulated_cuda(meta=True) as device:
        matrix = torch.empty(shape, dtype=torch.bfloat16, device="cuda")
        layer = GroupedLinear(None, False) if len(shape) == 3 else nn.Linear(1, 1, bias=False)
        layer.weight = nn.Parameter(matrix)
        install(layer, QuantizedWeight.of(matrix, ModelSettings(name="none", quantization=kind)))
        ends = [torch.empty(n, dtype=torch.int32, device="cuda") for n in shape[:-2]]

        def matrices_made_and_kept(rows):
            x = torch.empty(rows, shape[-1], dtype=torch.bfloat16, device="cuda")
            before = device.peak = device.held
            y = layer(x.requires_grad_(), *ends)
            return [
                (size - before - y.nbytes) / matrix.nbytes for size in (device.peak, device.held)
            ]

        matrices_made_and_kept(8)  # the self-check
        reads = device.reads
        assert matrices_made_and_kept(512 if ends else 64) == [0, 0] and device.reads == reads
        made, kept = matrices_made_and_kept(2**16)
        assert made < 1.1 and kept == 0
