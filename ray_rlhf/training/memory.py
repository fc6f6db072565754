"""An estimate of each worker's peak memory."""

import heapq
import math
from typing import Any

from torch import nn

from ray_rlhf.config.base import not_auto
from ray_rlhf.config.model import ModelSettings
from ray_rlhf.config.rewards import ModelReward
from ray_rlhf.config.settings import Config
from ray_rlhf.models.activations.compression import LEVELS
from ray_rlhf.models.base import base_skeleton
from ray_rlhf.models.classes import context_length
from ray_rlhf.models.logprobs import CHUNK_ROWS
from ray_rlhf.models.matmul import MOST_PREPACKED
from ray_rlhf.models.modules import count_parameters, decoder_blocks, is_linear, quantizable, widths
from ray_rlhf.models.teacher import teacher_model
from ray_rlhf.rewards.model import reward_skeleton
from ray_rlhf.rollout.kv_cache import PAGE_TOKENS
from ray_rlhf.rollout.scheduler import READ_AHEAD
from ray_rlhf.training.plan import Plan

_OWN_GIB_CPU = 1.0  # libraries, and the allocator's free blocks
_OWN_GIB_GPU = 0.5  # CUDA's context and workspaces
_LOGIT_COPIES = 3  # in float32: logits, log-probs, and probabilities or their gradient
_SAVED = 1.0  # saved activations, as a multiple of a block's linear inputs and outputs
_MOST_PROMPTS = 4096
_PREFILLED = 0.7  # the same for a pass without gradients
_SENSITIVE_SHARE = 1 / 3  # of the saved activations; a fixed level stores these at 8 bits


class Estimator:
    """Built for a plan's model and data. Calling it with a config gives each role's peak in GiB."""

    def __init__(self, plan: Plan) -> None:
        config, self.plan = plan.config, plan
        self.model = base_skeleton(config.model, config.classifies).model
        self.text, self.blocks = self.model.config.get_text_config(), decoder_blocks(self.model)
        self.context = context_length(self.model.config)
        lengths = longest_rows(plan, _MOST_PROMPTS)
        self.longest = lengths[0]
        if config.online and config.env:
            self.longest = config.most_tokens(0, self.context)
        # The lengths of the longest prompts to train on, and of those held out.
        self.prompts = [
            length - config.rollout.max_new_tokens for length in lengths if config.online
        ]
        self.held_out = sorted((len(one.ids) for one in plan.data.held_out.prompts), reverse=True)
        linears = filter(is_linear, self.blocks[-1].modules())
        self.block_width = sum(sum(widths(layer)) for layer in linears)
        self.logit_row = 0 if config.classifies else 4 * _LOGIT_COPIES * self.text.vocab_size
        reward_models = [reward for reward in config.rewards if isinstance(reward, ModelReward)]
        self.scorer_models = [
            (_sizes(model), own) for model, own in map(reward_skeleton, reward_models)
        ]
        if config.scorer_has_teacher:
            teacher = teacher_model(config)
            self.scorer_models.append((_sizes(base_skeleton(teacher).model), teacher))
        self.sizes, self.blocks_size = _sizes(self.model), count_parameters(self.blocks)

    def __call__(self, config: Config) -> dict[str, float]:
        """The memory is the GPU's for a role that has one."""
        size = 2 if config.model.dtype == "bfloat16" else 4
        base, decoding = _weights(self.sizes, config.model, size), self._decoding(config, size)
        logits = CHUNK_ROWS["cuda" if config.learner.gpus else "cpu"] * self.logit_row
        working = self._activations(config, size) + logits
        if "rollout" in config.roles and not config.rollout.workers:
            working = max(working, decoding)
        learning = base + self._trained(config) + working
        if size == 4 and not (config.learner.gpus or config.classifies):  # the prepacked head
            learning += self.text.vocab_size * self.text.hidden_size * size
        if config.learner.zero_stage == 3:
            learning -= self.blocks_size * size * (1 - 1 / not_auto(config.learner.workers))
        # The learner loads the whole base before sharding it, or on a CPU before quantising it.
        loading = base if config.learner.gpus else self.plan.base_size * size
        small = size == 4 and self.plan.base_size <= MOST_PREPACKED
        prepacked = small and not config.rollout.gpus and config.model.quantization == "none"
        teaching = config.scorer_has_teacher * logits
        found = {
            "learner": max(learning, loading),
            "rollout": base * (1 + prepacked) + 2 * self.plan.trainable_size * size + decoding,
            "scorer": sum(_weights(*one, size) for one in self.scorer_models) + teaching,
        }
        own = _OWN_GIB_GPU if config.learner.gpus else _OWN_GIB_CPU
        return {role: amount / 2**30 + own * bool(amount) for role, amount in found.items()}

    def _trained(self, config: Config) -> float:
        learner = config.learner
        # Bytes a parameter, and the ZeRO stage that shards them: for the weights, the gradients,
        # and Adam's moments with ZeRO's copy.
        parts = [(4, 3), (4, 2), (12 if learner.zero_stage else 8, 1)]
        if learner.offload != "none" and learner.gpus:
            parts.pop()
        ranks, stage = not_auto(learner.workers), learner.zero_stage
        return self.plan.trainable_size * sum(n / (ranks if stage >= at else 1) for n, at in parts)

    def _activations(self, config: Config, size: int) -> float:
        learner, unfrozen = config.learner, config.model.num_layers_unfrozen
        rows = config.train.batch_size / not_auto(learner.workers)
        tokens = max(min(not_auto(learner.micro_batch_tokens), rows * self.longest), self.longest)
        held = whole = _SAVED * self.block_width * size
        if learner.activations == "recompute":
            held = self.text.hidden_size * size
        if learner.activations == "compress":
            bits, adaptive = LEVELS[learner.compression]
            mean = bits if adaptive else bits + _SENSITIVE_SHARE * (8 - bits)
            held *= (mean + 0.5) / 8 / size
        # During its backward pass, one block has all its activations and their gradients.
        return tokens * ((len(self.blocks) if unfrozen == -1 else unfrozen) * held + 2 * whole)

    def _decoding(self, config: Config, size: int) -> float:
        """The KV cache is as large as training or evaluation needs, whichever is more."""
        rollout, heads = config.rollout, self.text.num_attention_heads
        page = PAGE_TOKENS["cuda" if config.learner.gpus else "cpu"]
        samplers = not_auto(rollout.workers) or not_auto(config.learner.workers)
        rows = prompt_tokens = 0
        for prompts, group, samples in (
            (self.prompts, config.group_size, config.train.batch_size * config.online),
            (self.held_out, 1, len(self.held_out)),
        ):
            own = math.ceil(samples / samplers)
            slots = min(not_auto(rollout.chunk_size), own)
            # A group's prompt stays until its last row ends, so about twice as many are held.
            held = math.ceil(min(own, slots * (min(group, 2) + READ_AHEAD)) / group)
            pages = sum(math.ceil((length - 1) / page) for length in prompts[:held])
            rows, prompt_tokens = max(rows, slots), max(prompt_tokens, pages * page)
        tokens = prompt_tokens + rows * math.ceil(config.most_tokens(0, self.context) / page) * page
        kv_heads = getattr(self.text, "num_key_value_heads", None) or heads
        width = getattr(self.text, "head_dim", None) or self.text.hidden_size // heads
        cache = tokens * 2 * len(self.blocks) * kv_heads * width * size
        prefilled = min(not_auto(config.learner.micro_batch_tokens), prompt_tokens)
        return cache + rows * self.logit_row + prefilled * _PREFILLED * self.block_width * size


def longest_rows(plan: Plan, count: int) -> list[int]:
    """The token counts of the longest training rows, with a full response if one is sampled."""
    return heapq.nlargest(count, (_length(plan.config, row) for row in plan.data.train))


def _sizes(model: nn.Module) -> tuple[int, int]:
    """The number of parameters, and how many of them can be quantised."""
    quantized = sum(layer.weight.numel() for layer in quantizable(model).values())
    return count_parameters(model), quantized


def _weights(sizes: tuple[int, int], settings: ModelSettings, size: int) -> float:
    scales = (8 + 32 / 256 if settings.double_quantization else 32) / 64
    each = {"none": size, "int8": 1, "nf4": (4 + scales) / 8}[settings.quantization]
    parameters, quantized = sizes
    return parameters * size - quantized * (size - each)


def _length(config: Config, row: Any) -> int:
    if config.online:
        return len(row.ids) + config.rollout.max_new_tokens
    return sum(len(sequence.ids) for sequence in row.sequences)
