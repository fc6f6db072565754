"""An estimate of each worker's peak memory."""

import copy
import math
from typing import Self

import torch

from ray_rlhf.config.base import not_auto
from ray_rlhf.config.limits import USUAL_PROMPT, Limits
from ray_rlhf.config.rewards import ModelReward
from ray_rlhf.config.settings import Config
from ray_rlhf.config.vllm import HEADROOM, vllm_shares_gpus
from ray_rlhf.models.activations.compression import LEVELS
from ray_rlhf.models.activations.counting import Saved, count_saved
from ray_rlhf.models.batching import KEYS_PER_TOKEN
from ray_rlhf.models.loading.base import base_skeleton
from ray_rlhf.models.logprobs import CHUNK_ROWS
from ray_rlhf.models.matmul import MOST_PREPACKED
from ray_rlhf.models.sizes import ModelSizes
from ray_rlhf.planning.cache_size import CacheDemand
from ray_rlhf.planning.plan import Plan
from ray_rlhf.rewards.model import reward_skeleton
from ray_rlhf.rewards.teacher import teacher_model

_OWN_GIB_CPU = 1.0  # libraries, and the allocator's free blocks
_OWN_GIB_GPU = 0.5  # CUDA's context and workspaces
_VLLM_GIB = 3.0  # a guess at a server's context, graphs, buffers and activations on each GPU
_VLLM_ASLEEP_GIB = 1.5  # and at what stays of them while it sleeps
_VLLM_ROWS = 16  # the fewest full-length rows that its KV cache should hold
_LOGIT_COPIES = 3  # in float32: logits, log-probs, and probabilities or their gradient
_HEAD_COPIES = 1.5  # times as many in the learner, which has errors and the last chunk's too
# Activations, as a multiple of a block's linear inputs and outputs:
_SAVED = 1.2  # those that it saves, if they cannot be counted
_WORKING = 0.7  # those that it holds while it runs, forwards or backwards
_OUTSIDE_BLOCKS = 16  # bytes a hidden value, for the last norm, the head's input and its gradient
_RESPONSE_STEPS = 32  # the lengths of responses among which to look for the fullest micro-batch
_SENSITIVE_SHARE = 1 / 3  # of the saved activations; a fixed level stores these at 8 bits
# The entry of an estimate for what learner and vLLM need in turns, and so only once on a GPU.
IN_TURNS = "in turns"


class Estimator:
    """Built for a plan's model and data. Calling it with a config gives each role's peak in GiB."""

    def __init__(self, plan: Plan) -> None:
        config, self.plan = plan.config, plan
        model = base_skeleton(config.model, config.classifies).model
        self.sizes = ModelSizes(model, frozen=config.lora is not None)
        self.text = model.config.get_text_config()
        prompt = plan.assumed.prompt if plan.assumed else None
        self.demand = CacheDemand(config, plan.data, plan.limits, prompt)
        self.limits = plan.limits.expected
        self.longest = longest_row(plan, self.limits)
        self.prefix = self.demand.prefix
        self._saved_by_dtype: dict[str, list[Saved]] = {}
        self.logit_row = 0 if config.classifies else 4 * _LOGIT_COPIES * self.text.vocab_size
        reward_models = [reward for reward in config.rewards if isinstance(reward, ModelReward)]
        self.scorer_models = [
            (ModelSizes(model), own) for model, own in map(reward_skeleton, reward_models)
        ]
        if config.scorer_has_teacher:
            teacher = teacher_model(config)
            self.scorer_models.append((ModelSizes(base_skeleton(teacher).model), teacher))

    def __call__(self, config: Config) -> dict[str, float]:
        """The memory is the GPU's for a role that has one, and each GPU's for a vLLM server."""
        size, sizes = _value_bytes(config), self.sizes
        chunk = CHUNK_ROWS["cuda" if config.learner.gpus else "cpu"]
        passes = self._micro_batches(config)
        logits = min(chunk, max(tokens for tokens, _ in passes)) * self.logit_row * _HEAD_COPIES
        working = max(self._activations(config, tokens, keys, logits) for tokens, keys in passes)
        if "rollout" in config.roles and not config.rollout.workers:
            working = max(working, self._decoding(config, size)) + self._paged_cache(config, size)
        working += sizes.dequantized(config.model, size)
        # Without LoRA, the base and the trained copies are whole until DeepSpeed shards them.
        whole = sizes.weights(config.model, size) + 4 * self.plan.trainable_size
        loading = 0 if config.lora else whole
        scoring = sum(model.weights(settings, size) for model, settings in self.scorer_models)
        found = {
            "learner": max(self._learner_weights(config, size) + working, loading),
            "rollout": self._sampler(config, size),
            "scorer": scoring + config.scorer_has_teacher * logits,
        }
        own = _OWN_GIB_GPU if config.learner.gpus else _OWN_GIB_CPU
        gib = {role: amount / 2**30 + own * bool(amount) for role, amount in found.items()}
        if vllm_shares_gpus(config):
            gib[IN_TURNS] = min(working / 2**30, gib["rollout"] - _VLLM_ASLEEP_GIB)
        return gib

    def at_full_length(self) -> Self:
        """For responses that all reach `rollout.max_new_tokens: auto`, and not for usual ones."""
        full = copy.copy(self)
        full.limits, full.longest = self.plan.limits, longest_row(self.plan, self.plan.limits)
        return full

    def cache_needed(self, config: Config) -> int:
        """The tokens with which no row waits for pages."""
        return self.demand.worst_case(config, self.limits)

    def weights_gib(self, config: Config) -> float:
        """The whole base, as the run stores it."""
        return self.sizes.weights(config.model, _value_bytes(config)) / 2**30

    def may_quantize(self, config: Config) -> bool:
        """Not a base that stays as it is stored, unless bitsandbytes passed over its experts."""
        return not self.sizes.keeps_codes(config.model) or bool(self.sizes.experts)

    def has_paged_cache(self, config: Config) -> bool:
        """Whether the run samples from a cache of `rollout.kv_cache_tokens`."""
        native = "rollout" in config.roles and config.rollout.engine == "native"
        return native and self._packs(config)

    def _learner_weights(self, config: Config, size: int) -> float:
        """The base, and the trained tensors with their optimiser state."""
        learner, sizes = config.learner, self.sizes
        ranks, stage = not_auto(learner.workers), learner.zero_stage
        held, on_gpu = sizes.weights(config.model, size), bool(learner.gpus)
        if stage == 3:  # a rank has its share of the blocks, the one that runs, and the next
            blocks = sizes.block_weights(config.model, size)
            share = 0 if on_gpu and learner.offload == "all" else 1 / ranks
            held -= blocks * (1 - share) * max(1 - 2 / sizes.depth, 0)
        elif size == 4 and not (on_gpu or config.classifies):  # the prepacked head
            held += self.text.vocab_size * self.text.hidden_size * size
        # Bytes a parameter, and whether ZeRO shards them: for the weights, the gradients, and
        # Adam's moments with ZeRO's copy. An adapter is whole during a pass at any stage.
        parts = [
            (4, stage == 3 and not config.lora),
            (4, stage >= 2),
            (12 if stage else 8, stage >= 1),
        ]
        if on_gpu and learner.offload != "none":
            parts.pop()
        each = sum(amount / (ranks if sharded else 1) for amount, sharded in parts)
        return held + self.plan.trainable_size * each

    def _sampler(self, config: Config, size: int) -> float:
        """For vLLM, the least that it runs well with. It fills the GPU's free memory with cache."""
        rollout, base = config.rollout, self.sizes.weights(config.model, size)
        if rollout.joins_vllm:
            return 0
        held = base + 2 * self.plan.trainable_size * size
        if rollout.starts_vllm:
            rows = min(not_auto(rollout.chunk_size), _VLLM_ROWS)
            held += rows * self.longest * self.sizes.kv_width * size
            return (held / rollout.vllm.tensor_parallel + _VLLM_GIB * 2**30) / (1 - HEADROOM)
        small = self.plan.base_size <= MOST_PREPACKED
        unpacked = self.sizes.dequantized(config.model, size)
        prepacked = small and not rollout.gpus and not unpacked
        working = self._decoding(config, size) + unpacked
        return held + base * prepacked + working + self._paged_cache(config, size)

    def _saved(self, config: Config) -> list[Saved]:
        """What each trained block saves."""
        dtype, unfrozen, sizes = config.model.dtype, config.model.num_layers_unfrozen, self.sizes
        if dtype not in self._saved_by_dtype:
            size, values = _value_bytes(config), _SAVED * sizes.block_width
            guess = Saved(values * size, values, sizes.kv_width / sizes.depth * size)
            counted = count_saved(sizes.model, config.lora, unfrozen, getattr(torch, dtype))
            blocks = sizes.depth if unfrozen == -1 else unfrozen
            self._saved_by_dtype[dtype] = counted or [guess] * blocks
        return self._saved_by_dtype[dtype]

    def _packs(self, config: Config) -> bool:
        """Whether the model is likely to pass the probe, which needs its weights."""
        if self.sizes.model.config.is_encoder_decoder or self.sizes.row_state:
            return False
        return all(block.key_bytes for block in self._saved(config))

    def _micro_batches(self, config: Config) -> list[tuple[float, float]]:
        """The tokens and the keys of the fullest micro-batches that a rank may get.

        Shorter responses let more rows in, and FlashAttention copies a shared prompt for each.
        """
        budget = max(not_auto(config.learner.micro_batch_tokens), self.longest)
        rows = math.ceil(config.train.batch_size / not_auto(config.learner.workers))
        unshared = min(budget, rows * self.longest)
        if not (config.online and self._packs(config)) or config.env:
            return [(unshared, unshared)]
        copies_keys = bool(config.learner.gpus) and config.model.dtype != "float32"
        group, most = min(config.group_size, rows), self.limits.response
        prompt, found = self.longest - most, list[tuple[float, float]]()
        for step in range(1, _RESPONSE_STEPS + 1):
            response = most * step / _RESPONSE_STEPS
            each = (prompt - self.prefix) / group + response
            count = min(rows, max((budget - self.prefix) / each, 1))
            count = min(count, KEYS_PER_TOKEN * budget / (prompt + response))
            tokens = self.prefix + count * each
            keys = count * (prompt + response + prompt / group * (group > 1))
            found.append((tokens, keys if copies_keys else tokens))
        total = self._saved_in_all(config)
        return [found[-1], max(found, key=lambda pair: total.bytes_for(*pair))]

    def _saved_in_all(self, config: Config) -> Saved:
        return Saved(*map(sum, zip(Saved(0, 0, 0), *self._saved(config), strict=True)))

    def _activations(self, config: Config, tokens: float, keys: float, logits: float) -> float:
        """Of one micro-batch, at its peak: in the head, or in the top block's backward pass."""
        learner, size, saved = config.learner, _value_bytes(config), self._saved(config)
        held = self._saved_in_all(config).bytes_for(tokens, keys)
        block = tokens * _WORKING * self.sizes.block_width * size
        if saved and learner.activations != "keep":
            block += held / len(saved)  # it is recomputed or restored whole
        if learner.activations == "recompute":
            held = len(saved) * tokens * self.text.hidden_size * size
        else:
            if learner.activations == "compress":
                bits, adaptive = LEVELS[learner.compression]
                mean = bits if adaptive else bits + _SENSITIVE_SHARE * (8 - bits)
                values = sum(
                    tokens * own.token_values + keys * own.key_bytes / size for own in saved
                )
                held = values * (mean + 0.5) / 8
            if size < 4:  # the trained weights, rounded to the base's dtype
                held += self.plan.trainable_size * size
        if (critic := config.algorithm.parts.critic) and critic.separate:
            held *= 2
        return held + tokens * _OUTSIDE_BLOCKS * self.text.hidden_size + max(block, logits)

    def _paged_cache(self, config: Config, size: int) -> float:
        """It is kept, also while a colocated learner trains."""
        if not self.has_paged_cache(config):
            return 0
        tokens = config.rollout.kv_cache_tokens
        if tokens == "auto":
            tokens = self.cache_needed(config)
        elif self.limits.open_ended:  # it grows only as far as the rows need
            tokens = min(tokens, self.cache_needed(config))
        return tokens * self.sizes.kv_width * size

    def _decoding(self, config: Config, size: int) -> float:
        """What sampling frees again: logits, a prefill, and the padded decoder's own cache."""
        demand, sizes, rows = self.demand, self.sizes, self.demand.rows(config)
        prefilled = min(not_auto(config.learner.micro_batch_tokens), rows * demand.longest_prompt)
        held = rows * self.logit_row + prefilled * _WORKING * sizes.block_width * size
        if not self._packs(config):
            longest = self.limits.longest(demand.longest_prompt)
            held += rows * (longest * sizes.kv_width * size + sizes.row_state)
        return held


def longest_row(plan: Plan, limits: Limits) -> int:
    """The tokens of the longest training row, with a response at its limit if one is sampled."""
    if plan.assumed and plan.config.online:
        return limits.longest(plan.assumed.prompt)
    if plan.assumed:
        sequences = 2 if plan.config.algorithm.learns_from == "pairs" else 1
        return sequences * min(sum(plan.assumed), plan.context)
    if not plan.data.train:  # a user's own loop brings its rows later
        return limits.longest(min(limits.prompt, USUAL_PROMPT)) or USUAL_PROMPT
    if plan.config.online:
        return limits.longest(max(len(prompt.ids) for prompt in plan.data.train))
    return max(sum(len(sequence.ids) for sequence in row.sequences) for row in plan.data.train)


def _value_bytes(config: Config) -> int:
    return 4 if config.model.dtype == "float32" else 2
