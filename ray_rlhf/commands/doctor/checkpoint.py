"""Checking a user's checkpoint on real text, against plain transformers and PEFT.

Only one copy of the model is held at a time, and in one dtype: ours first, and then the plain one.
So a checkpoint that fits the GPU once can be checked.
"""

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch
import transformers as hf
from torch import Tensor, nn

from ray_rlhf.commands.doctor.findings import Check
from ray_rlhf.commands.doctor.plain import plain_adapter, plain_logprobs, plain_model
from ray_rlhf.commands.doctor.random_policy import RandomPolicy, flattened, settings
from ray_rlhf.config.base import with_values
from ray_rlhf.config.settings import Config
from ray_rlhf.config.to_specs import model_spec
from ray_rlhf.core import notices
from ray_rlhf.core.records import Sample
from ray_rlhf.models.backbone import Backbone
from ray_rlhf.models.comparing import MARGIN, Comparer
from ray_rlhf.models.loading.base import base_skeleton
from ray_rlhf.models.loading.saving import save_result
from ray_rlhf.models.modules import decoder_blocks
from ray_rlhf.models.policy import Policy
from ray_rlhf.models.probe_text import probe_rows

_GROUP, _NEW_TOKENS = 2, 12
_PROMPT_TOKENS = 12, 7
# The output head's sums over the vocabulary alone move GPT-2's float32 gradient by 3e-4.
_NEGLIGIBLE = 1e-3
_SWAMPED = 0.5  # of the gradient's norm


@dataclass(frozen=True)
class _Ours:
    """What ray-rlhf computes, on the host."""

    paths: list[Check]
    samples: list[Sample]
    layers: list[str]  # the adapted ones
    logprobs: Tensor
    gradient: Tensor


def checkpoint_settings(name: str, dtype: str, trust_remote_code: bool, compiles: bool) -> Config:
    """The upper half of the blocks trains, so that the lower half is a trunk to replay."""
    config = settings(
        name,
        f"model.dtype={dtype}",
        f"model.trust_remote_code={str(trust_remote_code).lower()}",
        f"rollout.max_new_tokens={_NEW_TOKENS}",
        f"rollout.chunk_size={_GROUP * len(_PROMPT_TOKENS)}",
        "lora={rank: 4, alpha: 8}",
        *(["rollout.compile=true", "learner.compile=true"] if compiles else []),
    )
    blocks = len(decoder_blocks(base_skeleton(config.model).model))
    return with_values(config, {"model.num_layers_unfrozen": blocks - blocks // 2})


def check_checkpoint(config: Config, folder: Path) -> Iterator[Check]:
    """The fast paths that it takes, and then the comparisons. `folder` is for the adapter."""
    ours = _run_ours(config, folder)
    yield from ours.paths
    gc.collect()
    torch.cuda.empty_cache()
    dtype = getattr(torch, config.model.dtype)
    plain = plain_model(config.model, dtype, folder)
    adapter = plain_adapter(plain, ours.layers)

    def run_plain() -> tuple[Tensor, Tensor]:
        plain.zero_grad()
        rows = []
        for sample in ours.samples:
            logprobs = plain_logprobs(plain, [sample])
            logprobs.sum().backward()
            rows.append(logprobs.detach().cpu())
        gradient = [torch.zeros_like(part) if part.grad is None else part.grad for part in adapter]
        return torch.cat(rows), flattened(gradient).cpu()

    logprobs, gradient = run_plain()
    with Comparer(dtype).rounding_otherwise(_blocks(plain.get_base_model())):
        other_logprobs, other_gradient = run_plain()
    sampled = torch.tensor([value for sample in ours.samples for value in sample.response.logprobs])
    for name, found in ("sampling", sampled), ("the learner", ours.logprobs):
        gaps = ((values - logprobs).abs().mean() for values in (found, other_logprobs))
        yield _judged(name, "log-probs", *gaps)
    gap, own = (
        (found - gradient).norm() / gradient.norm() for found in (ours.gradient, other_gradient)
    )
    yield _judged("gradients", "they", gap, own)
    if own > _SWAMPED:
        advice = "" if dtype == torch.float32 else "; set model.dtype=float32"
        detail = f"rounding alone moves plain PEFT's gradient by {own:.2g} of its norm{advice}"
        yield Check("precision", False, detail)


def _blocks(model: hf.PreTrainedModel) -> list[nn.Module]:
    """With those of the encoder, if it has one."""
    blocks = list(decoder_blocks(model))
    if model.config.is_encoder_decoder:
        lists = (part for part in model.get_encoder().children() if isinstance(part, nn.ModuleList))
        blocks += chain.from_iterable(lists)
    return blocks


def _run_ours(config: Config, folder: Path) -> _Ours:
    policy = Policy(model_spec(config), learning=True)
    random_policy, tokenizer = RandomPolicy(config, policy), policy.base.tokenizer
    prompts = probe_rows(tokenizer, policy.backbone.vocabulary, max(_PROMPT_TOKENS))
    prompts = [row[:length] for row, length in zip(prompts, _PROMPT_TOKENS, strict=False)]
    samples = random_policy.sample(prompts, _GROUP)
    random_policy.sampler.release()
    layers = policy.adapters["policy"]
    adapter = [part for layer in layers.values() for part in (layer.lora_A, layer.lora_B)]
    total = policy([sample.tokens for sample in samples]).logprobs.sum()
    gradient = flattened(torch.autograd.grad(total, adapter, materialize_grads=True)).cpu()
    samples = [sample.with_trunk(None) for sample in samples]
    with torch.no_grad():  # this time through the trunk too
        logprobs = policy([sample.tokens for sample in samples]).logprobs.cpu()
    save_result(policy, folder)
    return _Ours(list(_fast_paths(policy.backbone)), samples, list(layers), logprobs, gradient)


def _fast_paths(backbone: Backbone) -> Iterator[Check]:
    """A fallback that the architecture needs is no failure."""
    fallbacks = backbone.fallbacks
    taken = {"packing": "used, with the paged KV cache", "plain head": "used"}
    if backbone.replays:
        taken["trunk replay"] = "used when model.num_layers_unfrozen leaves a trunk"
    if not backbone.layers:
        taken["padded cache"] = "used"
    for path in taken | fallbacks:
        if fallback := fallbacks.get(path):
            yield Check(path, fallback.by_design, f"not used. {fallback.message}")
        else:
            yield Check(path, True, taken[path])
    said = {fallback.message for fallback in fallbacks.values()}
    others = [text for text in notices.take() if text not in said]
    yield Check("this device's fast paths", not others, "; ".join(others) or "none was given up")


def _judged(name: str, what: str, gap: Tensor, own: Tensor) -> Check:
    """`own` is how far the plain path is from itself when it rounds differently."""
    limit = MARGIN * own + _NEGLIGIBLE
    detail = f"{what} differ by {gap:.1e}, and rounding explains {limit:.1e}"
    return Check(name, bool(gap <= limit), detail)
