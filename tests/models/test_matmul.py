from copy import deepcopy

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ray_rlhf.models import matmul
from tests import kit


@pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="needs an x86 CPU")
@pytest.mark.parametrize("wins", [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("length", [3, 100])
def test_every_choice_gives_torchs_own_outputs_and_gradients(monkeypatch, wins, length):
    monkeypatch.setattr(matmul, "_onednn_wins", lambda: wins)
    torch.manual_seed(0)
    layers = nn.Linear(8, 1024, bias=False), Conv1D(1024, 1024), nn.Linear(1024, 8)
    plain = nn.Sequential(*layers).requires_grad_(False)
    matmul.choose_products(fast := deepcopy(plain))
    inputs = torch.randn(2, length, 8, requires_grad=True)
    found, expected = fast(inputs), plain(inputs)
    assert "FrozenLinear" in found.grad_fn.name()
    kit.assert_close(found, expected)
    kit.assert_close(*(torch.autograd.grad(one.sum(), inputs)[0] for one in (found, expected)))


@pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="needs an x86 CPU")
@pytest.mark.parametrize("rows", [1, 5, 300])
def test_prepacked_weights_give_torchs_own_outputs_for_any_rows(rows):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(8, 70, bias=False), Conv1D(9, 70)).requires_grad_(False)
    matmul.prepack(fast := deepcopy(plain), rows=16)
    assert all(layer.forward.keywords["packed"].is_mkldnn for layer in fast)
    inputs = torch.randn(rows, 1, 8, requires_grad=True)
    both = fast(inputs), plain(inputs)
    kit.assert_close(*both)
    kit.assert_close(*(torch.autograd.grad(one.sum(), inputs)[0] for one in both))
