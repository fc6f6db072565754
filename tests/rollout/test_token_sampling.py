import pytest
import torch
import transformers as hf

from ray_rlhf.rollout.token_sampling import draw, restrict


@pytest.mark.parametrize("size", [1, 5, 255, 256, 257, 1000])
def test_evenly_spread_numbers_give_each_token_its_share(size):
    torch.manual_seed(size)
    weights = torch.rand(size) ** 8 * (torch.rand(size) < 0.5)
    weights[size // 2] = 0.5
    uniforms = torch.linspace(0, 1 - 1e-16, 5000, dtype=torch.double)
    counts = draw(weights.expand(5000, size), uniforms).bincount(minlength=size)
    assert (counts - 5000 * weights / weights.sum()).abs().max() < 2
    assert not counts[weights == 0].any()


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (50, 0.8), (10, 0.5), (50, 1e-6)])
def test_top_k_and_top_p_keep_what_transformers_keeps(top_k, top_p):
    torch.manual_seed(0)
    logits = torch.randn(20, 50) * 2
    theirs = hf.TopPLogitsWarper(top_p)(None, hf.TopKLogitsWarper(top_k)(None, logits))
    assert torch.equal(restrict(logits.softmax(1), top_k, top_p) > 0, theirs.isfinite())
