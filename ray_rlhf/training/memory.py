"""An estimate of what each role's worker holds at its peak."""

from typing import Any

from torch import nn

from ray_rlhf.config.base import chosen
from ray_rlhf.config.model import ModelSettings
from ray_rlhf.config.rewards import ModelReward
from ray_rlhf.config.settings import Config
from ray_rlhf.models.anatomy import count_parameters, decoder_blocks, is_linear, widths
from ray_rlhf.models.base import base_skeleton
from ray_rlhf.models.compression import LEVELS
from ray_rlhf.models.logprobs import CHUNK_ROWS
from ray_rlhf.models.quantization import quantizable
from ray_rlhf.rewards.model import reward_skeleton
from ray_rlhf.training.plan import Plan

_OWN_GIB_CPU = 1.0  # libraries, and what the allocator holds spare
_OWN_GIB_CARD = 0.5  # CUDA's context and workspaces
_LOGIT_COPIES = 3  # float32 ones: logits, log-probs, and probabilities or their gradient
_SAVED = 1.0  # for the backward pass, in units of a block's linear layers' inputs and outputs
_SENSITIVE_SHARE = 1 / 3  # of that, which a fixed level of compression keeps at 8 bits


class Estimator:
    """For one plan's model and data, under settings that may differ in what saves memory."""

    def __init__(self, plan: Plan) -> None:
        config, self.plan = plan.config, plan
        self.model = base_skeleton(config.model, config.classifies).model
        self.text, self.blocks = self.model.config.get_text_config(), decoder_blocks(self.model)
        self.longest = max(_length(config, row) for row in plan.data.train)
        self.logit_row = 0 if config.classifies else 4 * _LOGIT_COPIES * self.text.vocab_size
        judges = [reward for reward in config.rewards if isinstance(reward, ModelReward)]
        self.judges = list(map(reward_skeleton, judges))

    def __call__(self, config: Config) -> dict[str, float]:
        """GiB by role, on its card if it has one."""
        size = 2 if config.model.dtype == "bfloat16" else 4
        base, decoding = _weights(self.model, config.model, size), self._decoding(config, size)
        working = self._activations(config, size)
        working += CHUNK_ROWS["cuda" if config.learner.gpus else "cpu"] * self.logit_row
        if "rollout" in config.roles and not config.rollout.workers:
            working = max(working, decoding)
        learning = base + self._trained(config) + working
        if config.learner.zero_stage == 3:
            learning -= (
                count_parameters(self.blocks) * size * (1 - 1 / chosen(config.learner.workers))
            )
        # It loads the whole base before it divides it, or on a CPU before it quantises it.
        loading = base if config.learner.gpus else self.plan.base_size * size
        found = {
            "learner": max(learning, loading),
            "rollout": base + self.plan.trainable_size * size + decoding,
            "scorer": sum(_weights(*judge, size) for judge in self.judges),
        }
        own = _OWN_GIB_CARD if config.learner.gpus else _OWN_GIB_CPU
        return {role: amount / 2**30 + own * bool(amount) for role, amount in found.items()}

    def _trained(self, config: Config) -> float:
        learner = config.learner
        # Bytes of weights, gradients, and ZeRO's copy with Adam's moments; the stage that divides.
        parts = [(4, 3), (4, 2), (12 if learner.zero_stage else 8, 1)]
        if learner.offload != "none" and learner.gpus:
            parts.pop()
        ranks, stage = chosen(learner.workers), learner.zero_stage
        return self.plan.trainable_size * sum(n / (ranks if stage >= at else 1) for n, at in parts)

    def _activations(self, config: Config, size: int) -> float:
        learner, unfrozen = config.learner, config.model.num_layers_unfrozen
        rows = config.train.batch_size / chosen(learner.workers)
        tokens = max(min(chosen(learner.micro_batch_tokens), rows * self.longest), self.longest)
        layers = filter(is_linear, self.blocks[-1].modules())
        held = whole = _SAVED * sum(sum(widths(layer)) for layer in layers) * size
        if learner.activations == "recompute":
            held = self.text.hidden_size * size
        if learner.activations == "compress":
            bits, adaptive = LEVELS[learner.compression]
            mean = bits if adaptive else bits + _SENSITIVE_SHARE * (8 - bits)
            held *= (mean + 0.5) / 8 / size
        # One block's are whole during its backward pass, beside their gradients.
        return tokens * ((len(self.blocks) if unfrozen == -1 else unfrozen) * held + 2 * whole)

    def _decoding(self, config: Config, size: int) -> float:
        size = size if config.learner.gpus else 4
        heads = self.text.num_attention_heads
        share = (getattr(self.text, "num_key_value_heads", None) or heads) / heads
        cache = 2 * len(self.blocks) * self.text.hidden_size * share * self.longest * size
        return min(chosen(config.rollout.chunk_size), config.train.batch_size) * (
            cache + self.logit_row
        )


def _weights(model: nn.Module, settings: ModelSettings, size: int) -> float:
    scales = (8 + 32 / 256 if settings.double_quantization else 32) / 64
    each = {"none": size, "int8": 1, "nf4": (4 + scales) / 8}[settings.quantization]
    packed = sum(layer.weight.numel() for layer in quantizable(model).values())
    return count_parameters(model) * size - packed * (size - each)


def _length(config: Config, row: Any) -> int:
    if config.online:
        return len(row.ids) + config.rollout.max_new_tokens
    return sum(len(sequence.ids) for sequence in row.sequences)
