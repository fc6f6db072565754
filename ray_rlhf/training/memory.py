"""An estimate of each worker's peak memory."""

import heapq
import math
from typing import Any

from ray_rlhf.config.base import not_auto
from ray_rlhf.config.rewards import ModelReward
from ray_rlhf.config.settings import Config
from ray_rlhf.config.vllm import HEADROOM, vllm_shares_gpus
from ray_rlhf.models.activations.compression import LEVELS
from ray_rlhf.models.base import base_skeleton
from ray_rlhf.models.classes import context_length
from ray_rlhf.models.logprobs import CHUNK_ROWS
from ray_rlhf.models.matmul import MOST_PREPACKED
from ray_rlhf.models.sizes import ModelSizes
from ray_rlhf.models.teacher import teacher_model
from ray_rlhf.rewards.model import reward_skeleton
from ray_rlhf.rollout.kv_cache import PAGE_TOKENS
from ray_rlhf.rollout.scheduler import READ_AHEAD
from ray_rlhf.training.plan import Plan

_OWN_GIB_CPU = 1.0  # libraries, and the allocator's free blocks
_OWN_GIB_GPU = 0.5  # CUDA's context and workspaces
_VLLM_GIB = 3.0  # a guess at a server's context, graphs, buffers and activations on each GPU
_VLLM_ASLEEP_GIB = 1.5  # and at what stays of them while it sleeps
_VLLM_ROWS = 16  # the fewest full-length rows that its KV cache should hold
_LOGIT_COPIES = 3  # in float32: logits, log-probs, and probabilities or their gradient
_SAVED = 1.0  # saved activations, as a multiple of a block's linear inputs and outputs
_MOST_PROMPTS = 4096
_PREFILLED = 0.7  # the same for a pass without gradients
_SENSITIVE_SHARE = 1 / 3  # of the saved activations; a fixed level stores these at 8 bits
# The entry of an estimate for what learner and vLLM need in turns, and so only once on a GPU.
IN_TURNS = "in turns"


class Estimator:
    """Built for a plan's model and data. Calling it with a config gives each role's peak in GiB."""

    def __init__(self, plan: Plan) -> None:
        config, self.plan = plan.config, plan
        model = base_skeleton(config.model, config.classifies).model
        self.sizes, self.text = ModelSizes(model), model.config.get_text_config()
        self.context = context_length(model.config)
        lengths = longest_rows(plan, _MOST_PROMPTS)
        self.longest = lengths[0]
        if config.online and config.env:
            self.longest = config.most_tokens(0, self.context)
        # The lengths of the longest prompts to train on, and of those held out.
        self.prompts = [
            length - config.rollout.max_new_tokens for length in lengths if config.online
        ]
        held_out = max((one.prompts for one in plan.data.held_out.by_prefix().values()), key=len)
        self.held_out = sorted((len(one.ids) for one in held_out), reverse=True)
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
        size, sizes, tokens = _value_bytes(config), self.sizes, self._pass_tokens(config)
        chunk = CHUNK_ROWS["cuda" if config.learner.gpus else "cpu"]
        logits = min(chunk, tokens) * self.logit_row
        working = tokens * self._activations(config, size) + logits
        if "rollout" in config.roles and not config.rollout.workers:
            working = max(working, self._decoding(config, size))
        working += sizes.dequantized(config.model, size)
        # Without LoRA, the base and the trained copies are whole until DeepSpeed shards them.
        whole = sizes.weights(config.model, size) + 4 * self.plan.trainable_size
        loading = 0 if config.lora else whole
        scoring = sum(one.weights(settings, size) for one, settings in self.scorer_models)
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

    def weights_gib(self, config: Config) -> float:
        """The whole base, as the run stores it."""
        return self.sizes.weights(config.model, _value_bytes(config)) / 2**30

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
        small = size == 4 and self.plan.base_size <= MOST_PREPACKED
        prepacked = small and not rollout.gpus and config.model.quantization == "none"
        working = self._decoding(config, size) + self.sizes.dequantized(config.model, size)
        return held + base * prepacked + working

    def _pass_tokens(self, config: Config) -> float:
        batch = config.train.batch_size / not_auto(config.learner.workers) * self.longest
        return max(min(not_auto(config.learner.micro_batch_tokens), batch), self.longest)

    def _activations(self, config: Config, size: int) -> float:
        """Of one token."""
        learner, unfrozen = config.learner, config.model.num_layers_unfrozen
        held = whole = _SAVED * self.sizes.block_width * size
        if learner.activations == "recompute":
            held = self.text.hidden_size * size
        if learner.activations == "compress":
            bits, adaptive = LEVELS[learner.compression]
            mean = bits if adaptive else bits + _SENSITIVE_SHARE * (8 - bits)
            held *= (mean + 0.5) / 8 / size
        # During its backward pass, one block has all its activations and their gradients.
        return (self.sizes.depth if unfrozen == -1 else unfrozen) * held + 2 * whole

    def _decoding(self, config: Config, size: int) -> float:
        """The KV cache is as large as training or evaluation needs, whichever is more."""
        rollout, sizes = config.rollout, self.sizes
        page = PAGE_TOKENS
        samplers = not_auto(rollout.workers) or not_auto(config.learner.workers)
        rows, prompt_tokens, repeats = 0, 0, config.eval.samples_per_prompt
        for prompts, group, samples in (
            (self.prompts, config.group_size, config.train.batch_size * config.online),
            (self.held_out, repeats, repeats * len(self.held_out)),
        ):
            own = math.ceil(samples / samplers)
            slots = min(not_auto(rollout.chunk_size), own)
            # A group's prompt stays until its last row ends, so about twice as many are held.
            held = math.ceil(min(own, slots * (min(group, 2) + READ_AHEAD)) / group)
            pages = sum(math.ceil((length - 1) / page) for length in prompts[:held])
            rows, prompt_tokens = max(rows, slots), max(prompt_tokens, pages * page)
        tokens = prompt_tokens + rows * math.ceil(config.most_tokens(0, self.context) / page) * page
        cache = tokens * sizes.kv_width * size + rows * sizes.row_state
        prefilled = min(not_auto(config.learner.micro_batch_tokens), prompt_tokens)
        return cache + rows * self.logit_row + prefilled * _PREFILLED * sizes.block_width * size


def longest_rows(plan: Plan, count: int) -> list[int]:
    """The token counts of the longest training rows, with a full response if one is sampled."""
    return heapq.nlargest(count, (_length(plan.config, row) for row in plan.data.train))


def _value_bytes(config: Config) -> int:
    return 4 if config.model.dtype == "float32" else 2


def _length(config: Config, row: Any) -> int:
    if config.online:
        return len(row.ids) + config.rollout.max_new_tokens
    return sum(len(sequence.ids) for sequence in row.sequences)
