"""What `rollout.engine: vllm` means for the other sections."""

from ray_rlhf.config.base import not_auto
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import InputError

HEADROOM = 0.1  # of a GPU: vLLM takes all that is free when it starts, but for this


def uses_vllm(config: Config) -> bool:
    return config.rollout.engine == "vllm" and "rollout" in config.roles


def vllm_shares_gpus(config: Config) -> bool:
    """Whether vLLM is on the learner's GPUs, and sleeps while it learns. `gpus` are allocated."""
    if not (uses_vllm(config) and config.rollout.starts_vllm):
        return False
    shares = not_auto(config.rollout.gpus), not_auto(config.learner.gpus)
    return all(shares) and (config.cluster.inline or round(sum(shares), 4) <= 1)


def check_vllm_settings(config: Config) -> None:
    """Refuse the settings that vLLM cannot honour."""
    if uses_vllm(config) and (reason := _unsupported(config)):
        raise vllm_refusal(reason)


def vllm_refusal(reason: str) -> InputError:
    return InputError(f"rollout.engine: vllm {reason}. The native engine has no such limit")


def temperatures(config: Config) -> dict[str, float]:
    """Those that the run samples at, by their setting. Greedy log-probs are at 1."""
    found = {}
    if config.online or config.eval.temperature == "auto":
        found["rollout.temperature"] = config.rollout.temperature
    if config.eval.temperature != "auto":
        found["eval.temperature"] = config.eval.temperature or 1.0
    return found


def _unsupported(config: Config) -> str | None:
    if not config.lora:
        return "is sent only adapters, so it cannot sample with lora: null"
    if config.lora.expert_rank:
        return "cannot load the adapters of lora.expert_rank"
    if config.model.quantization != "none":
        return f"cannot reproduce the learner's model.quantization: {config.model.quantization}"
    for name, temperature in temperatures(config).items():
        if not 0.01 <= temperature <= 2:
            return f"samples at temperatures from 0.01 to 2, and {name} is {temperature:g}"
    if config.algorithm.parts.q_guidance:
        return "has no Q heads to guide it, so it needs algorithm.decode_beta: 0"
    return None
