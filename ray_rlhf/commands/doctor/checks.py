"""Each check runs one path on a tiny model, and compares it with PEFT's result in float32."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ray_rlhf import hardware
from ray_rlhf.commands.doctor.random_policy import GROUP, RandomPolicy, settings, write_random_model
from ray_rlhf.config.settings import Config
from ray_rlhf.models.policy import Policy
from ray_rlhf.records import Sample
from ray_rlhf.training.learner import Learner

_TINY = dict(
    vocab_size=512,
    hidden_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    initializer_range=0.06,
)
_QWEN = dict(intermediate_size=256, num_key_value_heads=2, head_dim=64)
_WINDOW = dict(use_sliding_window=True, sliding_window=24, max_window_layers=1)
# The first two share a prefix of more than a page.
_PROMPTS = [[*range(10, 150), 7, 8, 9], [*range(10, 150), *range(200, 230)], [5]]
# For a token's log-prob on average, and for a gradient relative to its norm.
_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.05}


class Mismatch(Exception):
    """A path's result is not plain PEFT's."""


def for_this_device(folder: Path) -> dict[str, Callable[[], str]]:
    """The checks by name. Each returns what it measured, or raises."""
    found, checks = hardware.probe(), dict[str, Callable[[], str]]()
    qwen = write_random_model(folder / "qwen", "qwen3", **_TINY, **_QWEN, **_WINDOW)
    bloom = write_random_model(folder / "bloom", "bloom", **_TINY)

    def add(name: str, check: Callable[[Config], str], *overrides: str, model: Path = qwen) -> None:
        checks[name] = partial(check, settings(model, "rollout.chunk_size=16", *overrides))

    for dtype in ["float32", *["bfloat16"] * found.native_bfloat16]:
        own = f"model.dtype={dtype}"
        add(f"sampling in {dtype}", _sampling, own, "rollout.compile=false")
        if found.cuda:
            add(f"sampling in {dtype} with CUDA graphs", _sampling, own)
        add(f"gradients in {dtype}", _gradients, own)
    if found.cuda:
        add("sampling with torch.compile", _sampling, "rollout.compile=true")
    add("sampling with the model's own KV cache", _sampling, model=bloom)
    add("gradients from the trunk's output", _gradients, "model.num_layers_unfrozen=1")
    add("gradients with recomputation", _gradients, "learner.activations=recompute")
    for quantization in "nf4", "int8":
        add(f"sampling on {quantization}", _sampling, f"model.quantization={quantization}")
        add(f"gradients on {quantization}", _gradients, f"model.quantization={quantization}")
    add("an update by DeepSpeed", _update, "model.dtype=float32", "train.max_grad_norm=null")
    return checks


@torch.no_grad()
def _sampling(config: Config) -> str:
    random_policy = RandomPolicy(Policy(config, learning=False))
    samples = random_policy.sample(_PROMPTS)
    found = torch.tensor([value for one in samples for value in one.response.logprobs])
    expected = _logprobs(random_policy.plain(torch.float32), samples).cpu()
    return _within((found - expected).abs().mean(), config, "log-probs")


def _gradients(config: Config) -> str:
    random_policy = RandomPolicy(Policy(config, learning=True))
    samples, plain = random_policy.sample(_PROMPTS), random_policy.plain(torch.float32)
    own, theirs = _adapters(random_policy.policy, plain)
    found = torch.autograd.grad(
        random_policy.policy([one.tokens for one in samples]).logprobs.sum(), own
    )
    expected = torch.autograd.grad(_logprobs(plain, samples).sum(), theirs)
    return _within(_relative(_flattened(found), _flattened(expected)), config, "gradients", 2)


def _update(config: Config) -> str:
    """One step of GRPO, against torch's AdamW."""
    learner = Learner(config)
    with closing(learner.engine):
        random_policy = RandomPolicy(learner.policy, randomize=False)
        samples, plain = random_policy.sample(_PROMPTS[1:]), random_policy.plain(torch.float32)
        own, theirs = _adapters(learner.policy, plain)
        before, scores = _flattened(own), np.tile([1.0, -1.0], GROUP)
        learner.learn(samples, scores.tolist())
        moved = _flattened(own) - before
    advantages = np.repeat(scores, [len(one.response.ids) for one in samples])
    logprobs = _logprobs(plain, samples)
    (-logprobs * logprobs.new_tensor(advantages.tolist())).mean().backward()
    torch.optim.AdamW(theirs, lr=1e-3, weight_decay=config.train.weight_decay).step()
    return _within(_relative(moved, _flattened(theirs) - before), config, "the weights' moves", 10)


def _logprobs(plain: Any, samples: list[Sample]) -> Tensor:
    """One sample at a time, with no padding and no cache."""
    found = []
    for one in samples:
        ids, start = torch.tensor([one.tokens.ids]).to(hardware.device()), len(one.prompt.ids)
        logits = plain(input_ids=ids).logits[0, start - 1 : -1]
        found.append(logits.log_softmax(1).gather(1, ids[0, start:, None])[:, 0])
    return torch.cat(found)


def _adapters(policy: Policy, plain: Any) -> tuple[list[Tensor], list[Tensor]]:
    """The LoRA tensors of our policy, and the matching ones of PEFT's model."""
    own: list[Tensor] = []
    theirs: list[Tensor] = []
    for path, lora_weights in policy.adapters["policy"].items():
        layer = plain.base_model.model.get_submodule(path)
        own += [lora_weights.lora_A, lora_weights.lora_B]
        theirs += [layer.lora_A.default.weight, layer.lora_B.default.weight]
    return own, theirs


def _flattened(tensors: Any) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def _relative(found: Tensor, expected: Tensor) -> Tensor:
    return (found - expected).norm() / expected.norm()


def _within(gap: Tensor, config: Config, what: str, slack: float = 1) -> str:
    said, most = f"{what} differ by {gap.item():.1e}", slack * _TOLERANCE[config.model.dtype]
    if not gap <= most:
        raise Mismatch(f"{said}, and rounding explains {most:g}")
    return said
