"""An estimate of each worker's peak memory."""

import copy
import math
from typing import NamedTuple, Self

import torch

from ray_rlhf.config.base import not_auto
from ray_rlhf.config.limits import USUAL_PROMPT, Limits
from ray_rlhf.config.rewards import ModelReward
from ray_rlhf.config.settings import Config
from ray_rlhf.config.vllm import HEADROOM, vllm_shares_gpus
from ray_rlhf.core.records import Prompt, TrainingExample
from ray_rlhf.models.activations.compression import LEVELS
from ray_rlhf.models.activations.counting import (
    HybridCache,
    Saved,
    count_hybrid_cache,
    count_saved,
)
from ray_rlhf.models.batching import KEYS_PER_TOKEN
from ray_rlhf.models.loading.base import base_skeleton
from ray_rlhf.models.loading.classes import placeholder_ids
from ray_rlhf.models.logprobs import CHUNK_ROWS
from ray_rlhf.models.matmul import MOST_PREPACKED
from ray_rlhf.models.recurrent.packed import SCAN_CHUNK
from ray_rlhf.models.sizes import ModelSizes
from ray_rlhf.models.vision.features import CACHE_BYTES
from ray_rlhf.planning.cache_size import CacheDemand
from ray_rlhf.planning.plan import Plan
from ray_rlhf.planning.special_tokens import rows_of
from ray_rlhf.rewards.model import reward_skeleton
from ray_rlhf.rewards.teacher import teacher_model
from ray_rlhf.rollout.states import slots_for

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
_UNEVEN_RUNS = 1.15  # a scan pads sequences of similar lengths to the longest of them
_SCAN_WORKING = 0.7  # of what a scan saves; it holds so much during a prefill
_STEP_STATES = 3  # copies of one layer's states that a decode step holds
# The entry of an estimate for what learner and vLLM need in turns, and so only once on a GPU.
IN_TURNS = "in turns"


class _MicroBatch(NamedTuple):
    tokens: float
    keys: float
    padding: float  # the tokens that a hybrid's scans add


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
        self._saved_by_dtype: dict[str, list[Saved]] = {}
        self._hybrid_by_dtype: dict[str, HybridCache | None] = {}
        self.has_images = bool(placeholder_ids(model.config)) and (
            not plan.data.train  # rows that come later may have some
            or plan.data.has_images
            or any(map(_has_images, rows_of(plan.data.held_out)))
        )
        # Different images have the same tokens.
        self.prefix = 0 if self.has_images else self.demand.prefix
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
        logits = min(chunk, max(own.tokens for own in passes)) * self.logit_row * _HEAD_COPIES
        working = max(self._activations(config, own, logits) for own in passes)
        if "rollout" in config.roles and not config.rollout.workers:
            working = max(working, self._decoding(config, size)) + self._caches(config, size)
        working += sizes.dequantized(config.model, size)
        native = config.rollout.engine == "native"
        encodes = not (config.online and native and config.rollout.workers)
        images = self._images(config, size, config.learner.gpus, encodes)
        # Without LoRA, the base and the trained copies are whole until DeepSpeed shards them.
        whole = sizes.weights(config.model, size) + 4 * self.plan.trainable_size
        loading = 0 if config.lora else whole
        scoring = sum(model.weights(settings, size) for model, settings in self.scorer_models)
        found = {
            "learner": max(self._learner_weights(config, size) + images + working, loading),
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

    def for_plan(self, plan: Plan) -> Self:
        """For a plan with the same model, data and trained blocks."""
        other = copy.copy(self)
        other.plan = plan
        return other

    def cache_needed(self, config: Config) -> int:
        """The tokens with which no row waits for pages."""
        return self.demand.worst_case(config, self.limits)

    def weights_gib(self, config: Config) -> float:
        """The whole base, as the run stores it."""
        return self.sizes.weights(config.model, _value_bytes(config)) / 2**30

    def may_quantize(self, config: Config) -> bool:
        """Not a base that stays as it is stored, unless bitsandbytes passed over its experts."""
        return not self.sizes.keeps_codes(config.model) or bool(self.sizes.experts)

    def state_slots(self, config: Config) -> int:
        """Those for a hybrid's rows. On a CPU, a slot takes no memory until it is used."""
        if not (self.has_paged_cache(config) and self._hybrid(config)):
            return 0
        on_gpu = config.rollout.gpus if config.rollout.workers else config.learner.gpus
        rows = not_auto(config.rollout.chunk_size) if on_gpu else self.demand.rows(config)
        return slots_for(rows)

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
            held += rows * self._row_bytes(config, self.longest, size)
            held += self._images(config, size, rollout.gpus, encodes=True)
            return (held / rollout.vllm.tensor_parallel + _VLLM_GIB * 2**30) / (1 - HEADROOM)
        small = self.plan.base_size <= MOST_PREPACKED
        unpacked = self.sizes.dequantized(config.model, size)
        prepacked = small and not rollout.gpus and not unpacked
        working = self._decoding(config, size) + unpacked
        held += self._images(config, size, rollout.gpus, encodes=True)
        return held + base * prepacked + working + self._caches(config, size)

    def _images(self, config: Config, size: int, gpus: object, encodes: bool) -> float:
        """The tower, in a process that `encodes` images, and their features in a CPU's memory."""
        if not self.has_images:
            return 0
        features = len(self.plan.data.train) * self.longest * self.text.hidden_size * size
        cached = 0 if gpus else min(features or CACHE_BYTES, CACHE_BYTES)
        return cached + (self.sizes.tower_parameters * size if encodes else 0)

    def _hybrid(self, config: Config) -> HybridCache | None:
        if (dtype := config.model.dtype) not in self._hybrid_by_dtype:
            model, recurs = self.sizes.model, self.sizes.row_state
            counted = count_hybrid_cache(model, getattr(torch, dtype)) if recurs else None
            self._hybrid_by_dtype[dtype] = counted
        return self._hybrid_by_dtype[dtype]

    def _row_bytes(self, config: Config, tokens: float, size: int) -> float:
        """The keys and values of a row of this length, and its recurrent states."""
        if hybrid := self._hybrid(config):
            return tokens * hybrid.token_bytes + sum(hybrid.states)
        return tokens * self.sizes.kv_width * size + self.sizes.row_state

    def _saved(self, config: Config) -> list[Saved]:
        """What each trained block saves."""
        dtype, unfrozen, sizes = config.model.dtype, config.model.num_layers_unfrozen, self.sizes
        if dtype not in self._saved_by_dtype:
            size, values = _value_bytes(config), _SAVED * sizes.block_width
            guess = Saved(values * size, values, sizes.kv_width / sizes.depth * size)
            mixers = hybrid.mixers if (hybrid := self._hybrid(config)) else ()
            counted = count_saved(sizes.model, config.lora, unfrozen, getattr(torch, dtype), mixers)
            blocks = sizes.depth if unfrozen == -1 else unfrozen
            self._saved_by_dtype[dtype] = counted or [guess] * blocks
        return self._saved_by_dtype[dtype]

    def _packs(self, config: Config) -> bool:
        """Whether the model is likely to pass the probe, which needs its weights."""
        if hybrid := self._hybrid(config):
            return bool(hybrid.token_bytes)
        if self.sizes.model.config.is_encoder_decoder or self.sizes.row_state:
            return False
        return all(block.key_bytes for block in self._saved(config))

    def _micro_batches(self, config: Config) -> list[_MicroBatch]:
        """The fullest micro-batches that a rank may get.

        Shorter responses let more rows in, and FlashAttention copies a shared prompt for each.
        """
        budget = max(not_auto(config.learner.micro_batch_tokens), self.longest)
        rows = math.ceil(config.train.batch_size / not_auto(config.learner.workers))
        unshared = min(budget, rows * self.longest)
        # Sequences of any lengths end, on average, in the middle of a scan's chunk.
        padding = (_UNEVEN_RUNS - 1) * unshared + rows * SCAN_CHUNK / 2
        apart = _MicroBatch(unshared, unshared, padding)
        if not (config.online and self._packs(config)) or config.env:
            return [apart]
        copies_keys = bool(config.learner.gpus) and config.model.dtype != "float32"
        group, most = min(config.group_size, rows), self.limits.response
        prompt, found = self.longest - most, list[_MicroBatch]()
        for step in range(1, _RESPONSE_STEPS + 1):
            response = most * step / _RESPONSE_STEPS
            each = (prompt - self.prefix) / group + response
            count = min(rows, max((budget - self.prefix) / each, 1))
            count = min(count, KEYS_PER_TOKEN * budget / (prompt + response))
            tokens = self.prefix + count * each
            keys = count * (prompt + response + prompt / group * (group > 1))
            padding = count * (_padding(prompt) / group + _padding(response))
            found.append(_MicroBatch(tokens, keys if copies_keys else tokens, padding))
        if self._hybrid(config):  # whose layers may be unable to go on from a shared prompt
            found.insert(
                0, apart._replace(padding=unshared / self.longest * _padding(self.longest))
            )
        total = self._saved_in_all(config)
        return [found[-1], max(found, key=lambda own: total.bytes_for(*own))]

    def _saved_in_all(self, config: Config) -> Saved:
        return Saved(*map(sum, zip(Saved(0, 0, 0, 0), *self._saved(config), strict=True)))

    def _activations(self, config: Config, batch: _MicroBatch, logits: float) -> float:
        """Of one micro-batch, at its peak: in the head, or in the top block's backward pass."""
        learner, size, saved = config.learner, _value_bytes(config), self._saved(config)
        (tokens, keys, _), held = batch, self._saved_in_all(config).bytes_for(*batch)
        block = tokens * _WORKING * self.sizes.block_width * size
        if saved and learner.activations != "keep":  # a block is recomputed or restored whole
            block += max(own.bytes_for(*batch) for own in set(saved))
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

    def _caches(self, config: Config, size: int) -> float:
        """The pages and the recurrent states. They stay while a colocated learner trains."""
        if not self.has_paged_cache(config):
            return 0
        tokens = config.rollout.kv_cache_tokens
        if tokens == "auto":
            tokens = self.cache_needed(config)
        elif self.limits.open_ended:  # it grows only as far as the rows need
            tokens = min(tokens, self.cache_needed(config))
        state = self._row_bytes(config, 0, size)
        return self._row_bytes(config, tokens, size) - state + self.state_slots(config) * state

    def _decoding(self, config: Config, size: int) -> float:
        """What sampling frees again: logits, a prefill, and the padded decoder's own cache."""
        demand, rows = self.demand, self.demand.rows(config)
        prefilled = min(not_auto(config.learner.micro_batch_tokens), rows * demand.longest_prompt)
        scan = _SCAN_WORKING * max((block.scan_bytes for block in self._saved(config)), default=0)
        held = rows * self.logit_row + prefilled * max(
            _WORKING * self.sizes.block_width * size, scan
        )
        if not self._packs(config):
            held += rows * self._row_bytes(config, self.limits.longest(demand.longest_prompt), size)
        elif hybrid := self._hybrid(config):
            held += rows * _STEP_STATES * max(hybrid.states)
            # A GPU copies the rows' states to check its graphs, and to wind back an episode.
            copies = (1 + bool(config.env)) if config.learner.gpus else 0
            held += rows * copies * sum(hybrid.states)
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


def _has_images(row: Prompt | TrainingExample) -> bool:
    return any(own.images for own in ([row] if isinstance(row, Prompt) else row.sequences))


def _padding(tokens: float) -> float:
    """What a scan adds to a sequence, as it works through whole chunks."""
    return _UNEVEN_RUNS * math.ceil(tokens / SCAN_CHUNK) * SCAN_CHUNK - tokens


def _value_bytes(config: Config) -> int:
    return 4 if config.model.dtype == "float32" else 2
