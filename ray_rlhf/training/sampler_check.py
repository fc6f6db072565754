"""Comparing the sampler's log-probs with the learner's."""

from ray_rlhf.core.errors import RunError
from ray_rlhf.core.records import Sample
from ray_rlhf.models.comparing import MARGIN
from ray_rlhf.training.model_runner import ModelRunner, response_mask, rollout_logprobs

# Mean gaps of a token's log-prob. Above the first the reference is compared too, and above the
# second the model's own rounding is measured.
_LIMITS = {"float32": (1e-3, 0.05), "bfloat16": (0.05, 0.25), "float16": (0.05, 0.25)}


def logprob_gap(runner: ModelRunner, samples: list[Sample], reference: bool = False) -> float:
    """The mean difference for a token, from the policy's log-probs or from the reference's."""
    logprobs = runner.compute_logprobs(samples, reference=reference, as_sampled=True).logprobs
    gaps = logprobs - rollout_logprobs(samples)
    return gaps[response_mask(samples)].abs().mean().item()


def check_vllm_gap(runner: ModelRunner, samples: list[Sample], gap: float) -> None:
    """Stop if vLLM did not sample from the policy. `gap` is the policy's, on these samples.

    A missing adapter shows while it is still small, as the reference then agrees better.
    """
    base = runner.model.spec.base
    rounding, most = _LIMITS[base.dtype]
    if not gap > rounding:
        return
    found = f"vLLM's log-probs differ from the policy's by {gap:.2g} for a token"
    if (other := logprob_gap(runner, samples, reference=True)) < gap / 3:
        raise RunError(
            f"the adapter did not arrive: {found}, but from the untrained model's by only "
            f"{other:.2g}. The server ignores the adapter, or cannot adapt lora.targets in this "
            "model; rollout.engine=native resumes the run without it"
        )
    if gap > most and gap > MARGIN * _own_rounding(runner, samples):
        raise RunError(
            f"{found}. The adapter did not arrive whole, or the server has another base than "
            f"{base.name} in {base.dtype}; rollout.engine=native resumes the run "
            "without it"
        )


def _own_rounding(runner: ModelRunner, samples: list[Sample]) -> float:
    """How far the policy is from itself when it rounds differently: 0.2 for Pythia in bfloat16."""
    usual = runner.compute_logprobs(samples)[0]
    with runner.model.backbone.rounding_otherwise():
        other = runner.compute_logprobs(samples)[0]
    return (other - usual)[response_mask(samples)].abs().mean().item()
