import random

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from ray_rlhf.kernels import cpu_recurrence

# Taken at import, before a test's model has its kernels chosen.
SCAN, STEP = modeling_qwen3_5.torch_chunk_gated_delta_rule, modeling_qwen3_5.causal_conv1d_update


def scan_inputs(seed, tokens, widths=(8, 12)):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows, heads, sharing = rng.randint(1, 3), rng.randint(1, 3), rng.choice([1, 2])
    gates = rows, tokens, heads * sharing
    inputs = {
        "query": torch.randn(rows, tokens, heads, widths[0]),
        "key": torch.randn(rows, tokens, heads, widths[0]),
        "value": torch.randn(*gates, widths[1]),
        "g": -torch.rand(gates) * rng.choice([0.01, 1, 20]),  # 20 overflows above the diagonal
        "beta": torch.rand(gates) * rng.choice([1, 2]),  # OLMo's reaches 2
    }
    if seed % 2:
        inputs["initial_state"] = torch.randn(rows, heads * sharing, *widths)
    return {name: tensor.requires_grad_() for name, tensor in inputs.items()}


def scan(function, query, key, value, **rest):
    if function is SCAN:  # an older transformers takes no shared heads
        sharing = value.shape[2] // key.shape[2]
        query, key = (tensor.repeat_interleave(sharing, 2) for tensor in (query, key))
    rest |= dict(output_final_state=True, use_qk_l2norm_in_kernel=True)
    return function(query, key, value, **rest)


@pytest.mark.parametrize("tokens", [1, 2, 63, 64, 65, 200])
@pytest.mark.parametrize("seed", range(6))
def test_the_scan_has_transformers_outputs_state_and_gradients(seed, tokens):
    inputs = scan_inputs(seed, tokens)
    right = scan(SCAN, **inputs)
    weights = [torch.randn_like(tensor) for tensor in right]

    def with_gradients(outputs):
        return *outputs, *torch.autograd.grad(outputs, list(inputs.values()), weights)

    own = scan(cpu_recurrence.gated_delta_rule, **inputs)
    torch.testing.assert_close(with_gradients(own), with_gradients(right), atol=2e-4, rtol=1e-3)
    with torch.no_grad():
        sampled = scan(cpu_recurrence.gated_delta_rule, **inputs)
    torch.testing.assert_close(sampled, right, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("tokens", [1, 70])
def test_the_scan_leaves_its_inputs_and_keeps_a_float32_state(tokens):
    inputs = {name: tensor.detach() for name, tensor in scan_inputs(1, tokens).items()}
    inputs |= {name: inputs[name].bfloat16() for name in ("query", "key", "value")}
    before = {name: tensor.clone() for name, tensor in inputs.items()}
    with torch.no_grad(), torch.autocast("cpu"):
        output, state = scan(cpu_recurrence.gated_delta_rule, **inputs)
    assert (output.dtype, state.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(inputs, before, atol=0, rtol=0)


def test_the_scan_keeps_no_more_for_the_backward_pass_than_the_plan_counts():
    """`plan` counts what transformers' code keeps."""

    def kept(function):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            scan(function, **scan_inputs(1, 256, widths=(128, 128)))
        return sum(storage.nbytes() for storage in storages.values())

    assert kept(cpu_recurrence.gated_delta_rule) <= kept(SCAN)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(12))
def test_the_convolutions_step_has_transformers_outputs_and_state(seed, dtype):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows, channels, width = rng.randint(1, 4), rng.randint(1, 9), rng.randint(2, 4)
    hidden = torch.randn(rows, channels, rng.choice([1, 1, 6]), dtype=dtype)
    state = torch.randn(rows, channels, width - seed % 2, dtype=dtype)
    weight = torch.randn(channels, width, dtype=dtype)
    bias = rng.choice([None, torch.randn(channels, dtype=dtype)])
    rest, own_state = (weight, bias, rng.choice([None, "silu"])), state.clone()
    own = cpu_recurrence.causal_conv1d_update(hidden, own_state, *rest)
    torch.testing.assert_close((own, own_state), (STEP(hidden, state, *rest), state))
