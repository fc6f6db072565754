import pytest
import torch
import transformers as hf
from torch.profiler import profile

from ray_rlhf.config.specs import SamplingParams
from ray_rlhf.models.top_tokens import TopTokens, keep_top_k, keep_top_p
from ray_rlhf.rollout.token_sampling import TokenSampler, draw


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
    kept = keep_top_k(logits.softmax(1), torch.full((20, 1), top_k), top_k)
    assert torch.equal(keep_top_p(kept, torch.full((20, 1), top_p)) > 0, theirs.isfinite())


@pytest.mark.parametrize("seed", range(8))
def test_top_p_keeps_the_fewest_tokens_that_hold_it_and_their_ties(seed):
    """From flat to peaked, and with the many ties of bfloat16."""
    torch.manual_seed(seed)
    logits = torch.randn(12, 20_000) * torch.logspace(-2, 1.3, 12)[:, None]
    weights = (logits.bfloat16().float() if seed % 2 else logits).softmax(1)
    top_p = torch.rand(12, 1).where(torch.rand(12, 1) < 0.8, 1.0)
    kept = keep_top_p(weights, top_p)
    least = kept.where(kept > 0, 1).amin(1, keepdim=True)
    assert torch.equal(kept, weights * (weights >= least))
    assert (kept.double().sum(1, keepdim=True) >= top_p - 1e-5).all()
    assert ((weights * (weights > least)).double().sum(1, keepdim=True) < top_p + 1e-5).all()
    assert torch.equal(kept[top_p[:, 0] == 1], weights[top_p[:, 0] == 1])


def test_top_p_sorts_nothing():
    sampler = TokenSampler([SamplingParams(top_p=0.9)] * 2, torch.device("cpu"))
    with profile() as profiler:
        sampler(torch.randn(2, 150_000), torch.rand(2, dtype=torch.double))
    names = {event.name for event in profiler.events()}
    assert "aten::scatter_add_" in names and not names & {"aten::sort", "aten::topk"}


@pytest.mark.parametrize("seed", range(4))
def test_the_learner_finds_the_tokens_that_were_kept(seed):
    torch.manual_seed(seed)
    logits = torch.randn(12, 3000) * torch.logspace(-1, 1, 12)[:, None]
    logits, top = logits.bfloat16().float(), TopTokens([None, 40][seed % 2], 0.3 + seed / 5)
    sampler = TokenSampler([SamplingParams(1.0, *top)] * 12, torch.device("cpu"))
    tokens, logprobs, kept = (part[:, None] for part in sampler(logits, torch.rand(12).double()))
    for counts in (kept, 0 * kept):
        mask = top.mask(logits.log_softmax(1).exp(), tokens, counts)
        assert torch.equal(mask.sum(1, keepdim=True), kept)
        renormalised = logits.masked_fill(~mask, -torch.inf).log_softmax(1).gather(1, tokens)
        torch.testing.assert_close(logprobs, renormalised)
