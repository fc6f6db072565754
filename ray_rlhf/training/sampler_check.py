"""Stopping a run whose vLLM server is not sampling from the policy."""

from collections.abc import Callable

from ray_rlhf.config.settings import Config
from ray_rlhf.errors import RunError

# Mean gaps of a token's log-prob: what rounding may explain, and what it cannot.
_LIMITS = {"float32": (1e-3, 0.05), "bfloat16": (0.05, 0.25)}


def check_vllm_gap(config: Config, gap: float, reference_gap: Callable[[], float]) -> None:
    """`gap` is between the sampler and the policy, and `reference_gap` the same for the reference.

    A missing adapter shows while it is still small, as the reference then agrees better.
    """
    rounding, most = _LIMITS[config.model.dtype]
    if config.rollout.engine != "vllm" or not gap > rounding:
        return
    found = f"vLLM's log-probs differ from the policy's by {gap:.2g} for a token"
    if (other := reference_gap()) < gap / 3:
        raise RunError(
            f"the adapter did not arrive: {found}, but from the untrained model's by only "
            f"{other:.2g}. The server ignores the adapter, or cannot adapt lora.targets in this "
            "model; rollout.engine=native resumes the run without it"
        )
    if gap > most:
        raise RunError(
            f"{found}. The adapter did not arrive whole, or the server has another base than "
            f"{config.model.name} in {config.model.dtype}; rollout.engine=native resumes the run "
            "without it"
        )
