"""An estimate of the tensors that each role's worker holds at its peak."""

from typing import Any

from ray_rlhf.config.base import chosen
from ray_rlhf.config.rewards import ModelReward
from ray_rlhf.models.anatomy import count_parameters, decoder_blocks
from ray_rlhf.models.base import base_skeleton
from ray_rlhf.models.logprobs import CHUNK_ROWS
from ray_rlhf.rewards.model import reward_model_size
from ray_rlhf.training.plan import Plan

_KEPT_FOR_BACKWARD = 20  # numbers for each token and trained block, in units of the model's width
_LOGIT_COPIES = 3  # float32 ones: logits, log-probs, and probabilities or their gradient


def estimate(plan: Plan) -> dict[str, float]:
    """GiB by role, on its card if it has one."""
    config, learner = plan.config, plan.config.learner
    model = base_skeleton(config.model, config.classifies).model
    text, blocks = model.config.get_text_config(), decoder_blocks(model)
    size, ranks = 2 if config.model.dtype == "bfloat16" else 4, chosen(learner.workers)
    longest = max(_length(plan, row) for row in plan.data.train)
    logit_row = 0 if config.classifies else 4 * _LOGIT_COPIES * text.vocab_size

    heads = text.num_attention_heads
    cached_width = text.hidden_size * (getattr(text, "num_key_value_heads", None) or heads) / heads
    rows = min(chosen(config.rollout.chunk_size), config.train.batch_size)
    decoding = rows * (2 * len(blocks) * cached_width * longest * size + logit_row)

    # Weights, gradients, and ZeRO's own copy with Adam's moments; then the stage that divides each.
    parts = [(4, 3), (4, 2), (12 if learner.zero_stage else 8, 1)]
    if learner.offload != "none" and learner.gpus:
        parts.pop()
    trained = sum(each / (ranks if learner.zero_stage >= stage else 1) for each, stage in parts)
    base = whole = float(plan.base_size * size)
    if learner.zero_stage == 3:
        base -= count_parameters(blocks) * size * (1 - 1 / ranks)
    unfrozen = len(blocks) if (n := config.model.num_layers_unfrozen) == -1 else n
    tokens = min(chosen(learner.micro_batch_tokens), config.train.batch_size * longest / ranks)
    working = max(tokens, longest) * unfrozen * text.hidden_size * size * _KEPT_FOR_BACKWARD
    working += CHUNK_ROWS["cuda" if learner.gpus else "cpu"] * logit_row
    if "rollout" in config.roles and not config.rollout.workers:
        working = max(working, decoding)

    judges = [reward for reward in config.rewards if isinstance(reward, ModelReward)]
    found = {
        "learner": max(base + plan.trainable_size * trained + working, whole),  # it loads whole
        "rollout": whole + plan.trainable_size * size + decoding,
        "scorer": sum(map(reward_model_size, judges)) * size,
    }
    return {role: amount / 2**30 for role, amount in found.items()}


def _length(plan: Plan, row: Any) -> int:
    if plan.config.online:
        return len(row.ids) + plan.config.rollout.max_new_tokens
    return sum(len(sequence.ids) for sequence in row.sequences)
