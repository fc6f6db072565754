import pytest
import torch

from ray_rlhf import hardware
from ray_rlhf.models.matmul import use_onednn
from tests import kit, tiny


@pytest.mark.skipif(not torch.cpu._is_avx512_supported(), reason="needs AVX-512")
def test_onednn_gives_torchs_own_outputs_and_gradients(gpt2, monkeypatch):
    monkeypatch.setattr(hardware, "is_amd", lambda: True)
    plain, fast = (tiny.plain(gpt2).requires_grad_(False) for _ in range(2))
    use_onednn(fast)
    inputs = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    found, expected = (model(inputs_embeds=inputs).logits for model in (fast, plain))
    assert "FrozenLinear" in found.grad_fn.name()
    kit.assert_close(found, expected)
    kit.assert_close(*(torch.autograd.grad(one.std(), inputs)[0] for one in (found, expected)))
