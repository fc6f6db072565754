import random

import pytest
import torch

from ray_rlhf.core.records import Tokens
from ray_rlhf.models.attention.packed_batch import PackedBatch
from ray_rlhf.models.attention.registry import Layer
from ray_rlhf.text.prefixes import extend, shared_prefixes
from tests import kit, tiny
from tests.cuda import simulated_cuda


def packed(rows):
    lasts = [extend(*pair) for pair in zip(shared_prefixes(rows), rows, strict=True)]
    segments = dict.fromkeys(segment for last in lasts for segment in last.path)
    return PackedBatch(list(segments), torch.device("cpu")), lasts


@pytest.mark.parametrize("seed", range(20))
def test_packed_rows_come_back_whole_and_hold_each_prefix_once(seed):
    rng = random.Random(seed)
    rows = [tuple(rng.choices(range(2), k=rng.randint(1, 7))) for _ in range(rng.randint(1, 9))]
    batch, lasts = packed(rows)
    for row, last in zip(rows, lasts, strict=True):
        assert tuple(batch.ids[0, batch.indices(last)].tolist()) == row
        assert batch.positions[0, batch.indices(last)].tolist() == list(range(len(row)))
    assert batch.ids.numel() == len({row[: at + 1] for row in rows for at in range(len(row))})


@pytest.mark.parametrize("seed", range(8))
def test_packed_attention_and_its_gradients_equal_each_rows_own(seed):
    """The rows are long enough to be cut into several tiles."""
    rng, window = random.Random(seed), [None, 37][seed % 2]
    rows = [(0,) * rng.randint(0, 400) + (n,) * rng.randint(1, 90) for n in range(1, 6)]
    batch, lasts = packed(rows)
    torch.manual_seed(seed)
    tensors = [torch.randn(1, n, batch.ids.numel(), 8, requires_grad=True) for n in (4, 2, 2)]
    output = batch.attend(Layer(0, 4, 2, 8, 8, window), *tensors, 0.3)[0]
    found, expected = [], []
    for row, last in zip(rows, lasts, strict=True):
        own = [one[:, :, batch.indices(last)] for one in tensors]
        mask = torch.ones(len(row), len(row), dtype=torch.bool).tril().triu(1 - (window or 999))
        plain = torch.nn.functional.scaled_dot_product_attention
        expected.append(plain(*own, mask, scale=0.3, enable_gqa=True)[0].transpose(0, 1))
        found.append(output[batch.indices(last)])
    both = torch.cat(found), torch.cat(expected)
    kit.assert_close(*both)
    gradients = (torch.autograd.grad(one.square().sum(), tensors) for one in both)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_a_long_rows_memory_is_linear_in_its_tokens(tmp_path):
    sizes = dict(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    name = tiny.language_model(tmp_path, "llama", max_position_embeddings=2**15, **sizes)
    config, peaks = kit.settings(name), []
    for tokens in 2048, 16384:
        with simulated_cuda() as device:  # in float32 it takes a CPU's path, and counts its bytes
            policy = kit.policy(config)
            device.peak = before = device.held
            policy([kit.sample([5] * (tokens - 8), [6] * 8).tokens]).logprobs.sum().backward()
            peaks.append(device.peak - before)
    assert peaks[1] <= 8.5 * peaks[0] and peaks[1] < 2**29


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("architecture", "windows"),
    [
        ("gpt2", [None] * 3),
        ("llama", [None] * 3),
        ("opt", [None] * 3),
        ("mistral", [4] * 3),
        ("gemma3_text", [4, None] * 2),
        ("bloom", []),
        ("t5", []),
    ],
)
def test_the_probe_finds_the_layers_that_our_attention_can_serve(
    tmp_path, architecture, windows, dtype
):
    config = kit.settings(tiny.language_model(tmp_path, architecture), f"model.dtype={dtype}")
    backbone = kit.policy(config, learning=False).backbone
    assert [layer.window for layer in backbone.layers] == windows
    assert backbone.packs(1000) == bool(windows)


def test_a_shared_prefix_is_computed_once_and_gets_every_rows_gradient(tmp_path):
    policy = kit.policy(kit.settings(tiny.language_model(tmp_path, "llama")))
    kit.disturb(policy)
    rows = [Tokens([5, 6, 7, *own], [(3, 3 + len(own))]) for own in ([8], [9, 10, 11], [8, 12])]
    rows.append(Tokens([5, 6, 20, 21, 22], [(4, 5)]))  # another prompt that starts alike
    seen = []
    policy.branch[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:2]))

    together = policy(rows).logprobs
    alone = torch.cat([policy([row]).logprobs for row in rows])
    assert seen[0] == (1, 3 + 0 + 2 + 1 + 2)
    kit.assert_close(together, alone)
    adapter = list(policy.trainable["policy"].values())
    gradients = (torch.autograd.grad(one.sum(), adapter) for one in (together, alone))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
