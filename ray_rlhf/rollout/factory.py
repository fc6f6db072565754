"""The sampler that `rollout.engine` names."""

from pathlib import Path

from ray_rlhf.config.specs import SamplerSpec
from ray_rlhf.models.policy import Policy
from ray_rlhf.rollout.protocol import Sampler
from ray_rlhf.rollout.sampler import NativeSampler
from ray_rlhf.rollout.vllm.sampler import VllmSampler


def build_sampler(
    spec: SamplerSpec, log: Path | None = None, policy: Policy | None = None
) -> Sampler:
    """A vLLM server writes to `log`. The native sampler shares `policy` if one is given."""
    if spec.vllm:
        return VllmSampler(spec, log)
    return NativeSampler(spec, policy)
