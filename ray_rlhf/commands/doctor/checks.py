"""Each check runs one path on a tiny model, and compares it with PEFT's result in float32."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ray_rlhf.commands.doctor.plain import plain_adapter, plain_logprobs
from ray_rlhf.commands.doctor.random_policy import (
    GROUP,
    Mismatch,
    RandomPolicy,
    flattened,
    settings,
    write_random_model,
)
from ray_rlhf.commands.doctor.ranks import check_two_ranks
from ray_rlhf.config.settings import Config
from ray_rlhf.config.to_specs import learner_spec, model_spec
from ray_rlhf.core import hardware, notices
from ray_rlhf.models.policy import Policy
from ray_rlhf.training.learner import Learner

_TINY = dict(
    vocab_size=512,
    hidden_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    initializer_range=0.06,
)
_QWEN = dict(intermediate_size=256, num_key_value_heads=2, head_dim=64)
_MIXTURE = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
_WINDOW = dict(use_sliding_window=True, sliding_window=24, max_window_layers=1)
# The first two share a prefix of more than a page.
_PROMPTS = [[*range(10, 150), 7, 8, 9], [*range(10, 150), *range(200, 230)], [5]]
# For a token's log-prob on average, and for a gradient relative to its norm.
_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.05, "float16": 0.01}


def for_this_device(folder: Path, compiles: bool) -> dict[str, Callable[[], str]]:
    """The checks by name. Each returns what it measured, or raises."""
    found, checks = hardware.probe(), dict[str, Callable[[], str]]()
    qwen = write_random_model(folder / "qwen", "qwen3", **_TINY, **_QWEN, **_WINDOW)
    mixture = write_random_model(folder / "mixture", "qwen3_moe", **_TINY, **_QWEN, **_MIXTURE)
    bloom = write_random_model(folder / "bloom", "bloom", **_TINY)

    def add(name: str, check: Callable[[Config], str], *overrides: str, model: Path = qwen) -> None:
        checks[name] = partial(check, settings(model, "rollout.chunk_size=16", *overrides))

    dtypes = {"float32": True, "bfloat16": found.native_bfloat16, "float16": found.cuda}
    for dtype in filter(dtypes.get, dtypes):
        own = f"model.dtype={dtype}"
        add(f"sampling in {dtype}", _sampling, own, "rollout.compile=false")
        if found.cuda:
            add(f"sampling in {dtype} with CUDA graphs", _sampling, own)
        add(f"gradients in {dtype}", _gradients, own)
    if found.cuda or compiles:
        add("sampling with torch.compile", _sampling, "rollout.compile=true")
        add("gradients with torch.compile", _gradients, "learner.compile=true")
    add("sampling with the model's own KV cache", _padded_sampling, model=bloom)
    add("gradients from the trunk's output", _gradients, "model.num_layers_unfrozen=1")
    add("gradients with recomputation", _gradients, "learner.activations=recompute")
    for quantization in "nf4", "int8":
        add(f"sampling on {quantization}", _sampling, f"model.quantization={quantization}")
        add(f"gradients on {quantization}", _gradients, f"model.quantization={quantization}")
    for name, quantization in ("a mixture", "none"), ("a mixture in nf4", "nf4"):
        own = f"model.quantization={quantization}"
        add(f"sampling on {name}", _sampling, own, model=mixture)
        add(f"gradients on {name}", _gradients, own, model=mixture)
    add("an update by DeepSpeed", _update, "model.dtype=float32", "train.max_grad_norm=null")
    checks["an update by two ranks"] = partial(check_two_ranks, qwen)
    return checks


def _padded_sampling(config: Config) -> str:
    policy = Policy(model_spec(config), learning=False)
    notices.take()  # this model was chosen because it cannot use the paged KV cache
    return _sampling(config, policy)


@torch.no_grad()
def _sampling(config: Config, policy: Policy | None = None) -> str:
    random_policy = RandomPolicy(config, policy or Policy(model_spec(config), learning=False))
    samples = random_policy.sample(_PROMPTS)
    found = torch.tensor([value for sample in samples for value in sample.response.logprobs])
    expected = plain_logprobs(random_policy.plain(torch.float32), samples).cpu()
    return _within((found - expected).abs().mean(), config, "log-probs")


def _gradients(config: Config) -> str:
    random_policy = RandomPolicy(config, Policy(model_spec(config), learning=True))
    samples, plain = random_policy.sample(_PROMPTS), random_policy.plain(torch.float32)
    own, theirs = _adapters(random_policy.policy, plain)
    found = torch.autograd.grad(
        random_policy.policy([sample.tokens for sample in samples]).logprobs.sum(), own
    )
    expected = torch.autograd.grad(plain_logprobs(plain, samples).sum(), theirs)
    return _within(_relative(flattened(found), flattened(expected)), config, "gradients", 2)


def _update(config: Config) -> str:
    """One step of GRPO, against torch's AdamW."""
    learner = Learner(learner_spec(config))
    with closing(learner.engine):
        random_policy = RandomPolicy(config, learner.policy, randomize=False)
        samples, plain = random_policy.sample(_PROMPTS[1:]), random_policy.plain(torch.float32)
        own, theirs = _adapters(learner.policy, plain)
        before, scores = flattened(own), np.tile([1.0, -1.0], GROUP)
        learner.learn(samples, scores.tolist())
        moved = flattened(own) - before
    advantages = np.repeat(scores, [len(sample.response.ids) for sample in samples])
    logprobs = plain_logprobs(plain, samples)
    (-logprobs * logprobs.new_tensor(advantages.tolist())).mean().backward()
    torch.optim.AdamW(theirs, lr=1e-3, weight_decay=config.train.weight_decay).step()
    return _within(_relative(moved, flattened(theirs) - before), config, "the weights' moves", 10)


def _adapters(policy: Policy, plain: Any) -> tuple[list[Tensor], list[Tensor]]:
    """The LoRA tensors of our policy, and the matching ones of PEFT's model."""
    layers = policy.adapters["policy"]
    own: list[Tensor] = [part for layer in layers.values() for part in (layer.lora_A, layer.lora_B)]
    return own, plain_adapter(plain, layers)


def _relative(found: Tensor, expected: Tensor) -> Tensor:
    return (found - expected).norm() / expected.norm()


def _within(gap: Tensor, config: Config, what: str, slack: float = 1) -> str:
    said, most = f"{what} differ by {gap.item():.1e}", slack * _TOLERANCE[config.model.dtype]
    if not gap <= most:
        raise Mismatch(f"{said}, and rounding explains {most:g}")
    return said
