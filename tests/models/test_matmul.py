from copy import deepcopy

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ray_rlhf.core.internals.torch import content_of, cpu_supports
from ray_rlhf.models import matmul
from tests import kit, tiny


@pytest.mark.skipif(not cpu_supports("avx2"), reason="needs an x86 CPU")
@pytest.mark.parametrize("wins", [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("length", [3, 100])
def test_every_choice_gives_torchs_own_outputs_and_gradients(monkeypatch, wins, length):
    monkeypatch.setattr(matmul, "_onednn_wins", lambda: wins)
    torch.manual_seed(0)
    layers = nn.Linear(8, 1024, bias=False), Conv1D(1024, 1024), nn.Linear(1024, 8)
    plain = nn.Sequential(*layers).requires_grad_(False)
    fast = deepcopy(plain).apply(matmul.use_fast_matmuls)
    inputs = torch.randn(2, length, 8, requires_grad=True)
    found, expected = fast(inputs), plain(inputs)
    assert "frozen_linear" in found.grad_fn.name()
    kit.assert_close(found, expected)
    kit.assert_close(*(torch.autograd.grad(one.sum(), inputs)[0] for one in (found, expected)))


@pytest.mark.skipif(not cpu_supports("avx2"), reason="needs an x86 CPU")
@pytest.mark.parametrize("rows", [1, 5, 300])
def test_prepacked_weights_give_torchs_own_outputs_for_any_rows(rows):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(99, 700, bias=False), Conv1D(95, 700)).requires_grad_(False)
    fast = deepcopy(plain).apply(matmul.use_fast_matmuls)
    matmul.prepack(fast, rows=16)
    assert all(content_of(layer.prepacked).is_mkldnn for layer in fast)
    inputs = torch.randn(rows, 1, 99, requires_grad=True)
    both = fast(inputs), plain(inputs)
    kit.assert_close(*both)
    kit.assert_close(*(torch.autograd.grad(one.sum(), inputs)[0] for one in both))


@pytest.mark.skipif(not cpu_supports("avx512_bf16"), reason="needs native bfloat16")
@pytest.mark.parametrize("rows", [1, 5, 300])
@torch.no_grad()
def test_prepacking_in_bfloat16_changes_neither_a_layer_nor_a_centred_head(rows):
    torch.manual_seed(0)
    layer, head = nn.Linear(99, 700).bfloat16(), nn.Linear(99, 700, bias=False).bfloat16()
    head.weight += 2  # so that all logits are near 200, where bfloat16 steps by 1
    inputs = (torch.randn(rows, 1, 99) + 1).bfloat16()
    plain, logits = layer(inputs), inputs.float() @ head.weight.float().T
    matmul.use_fast_matmuls(layer)
    matmul.centre_head(head)
    matmul.prepack(nn.ModuleList([layer, head]), rows=16)
    assert content_of(layer.prepacked).is_mkldnn and content_of(head.prepacked).is_mkldnn
    torch.testing.assert_close(layer(inputs), plain, atol=0.02, rtol=0.02)
    found = head(inputs).float().log_softmax(2)
    torch.testing.assert_close(found, logits.log_softmax(2), atol=0.03, rtol=0)


@pytest.mark.parametrize("override", ["lora.rank=4", "lora=null", "model.quantization=nf4"])
def test_a_prepacked_sampler_follows_trained_and_quantised_weights(tmp_path, monkeypatch, override):
    monkeypatch.setattr(matmul, "_SMALL_WEIGHT", 0)
    config = kit.settings(tiny.language_model(tmp_path, "llama"), override)
    sampler, policy = kit.sampler(config), kit.policy(config)
    kit.disturb(policy)
    samples = kit.draw(sampler, policy)
    found = torch.tensor([value for one in samples for value in one.response.logprobs])
    kit.assert_close(found, policy(kit.tokens(samples)).logprobs.detach())
