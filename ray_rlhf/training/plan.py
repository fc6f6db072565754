"""Everything that can be checked and decided about a run before any weights are loaded."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from ray_rlhf.config.resolve import resolve
from ray_rlhf.config.settings import Config
from ray_rlhf.data.encoding import PromptEncoder
from ray_rlhf.data.prompts import PromptSets, build_prompts
from ray_rlhf.data.rows import Row
from ray_rlhf.errors import InputError
from ray_rlhf.hardware import Hardware
from ray_rlhf.models.loading import context_length, load_skeleton
from ray_rlhf.models.roles import Overlaid
from ray_rlhf.models.tokenizer import load_tokenizer
from ray_rlhf.rewards.scorer import check_rewards


@dataclass(frozen=True)
class Plan:
    config: Config
    prompts: PromptSets
    base_size: int
    trainable_size: int
    choices: dict[str, Any] = field(default_factory=dict)  # what each `auto` became

    def resolved(self, hardware: Hardware, gpus: float) -> Self:
        config, choices = resolve(
            self.config,
            rows=len(self.prompts.train),
            cuda=hardware.cuda,
            native_bfloat16=hardware.native_bfloat16,
            gpus=gpus,
        )
        return replace(self, config=config, choices=choices)

    def describe(self) -> list[str]:
        config, prompts = self.config, self.prompts
        total = self.base_size + (self.trainable_size if config.lora else 0)
        data = f"{len(prompts.train):,} prompts to train on, {len(prompts.eval):,} to evaluate on"
        for count, fate in ((prompts.shortened, "shortened"), (prompts.dropped, "dropped")):
            if count:
                data += f"; {count:,} over {prompts.limit} tokens {fate}"
        lines = [
            f"{config.algorithm.name.upper()} on {config.model.name}: "
            f"{self.trainable_size:,} of {total:,} parameters are trainable",
            data,
            f"{config.train.steps} steps of {config.train.batch_size} samples = "
            f"{config.prompts_per_step} prompts × {config.group_size}",
        ]
        if self.choices:
            lines.append("auto: " + ", ".join(f"{k}={v}" for k, v in self.choices.items()))
        return lines


def make_plan(config: Config, train: list[Row], held_out: list[Row]) -> Plan:
    skeleton = load_skeleton(config.model)
    model = Overlaid(skeleton, config, with_critic=True)
    trainable = sum(
        tensor.numel() for named in model.trainable.values() for tensor in named.values()
    )

    seq2seq = skeleton.config.is_encoder_decoder
    encoder = PromptEncoder(load_tokenizer(config.model), config.data, seq2seq)
    limit = _prompt_limit(config, context_length(skeleton.config), seq2seq)
    prompts = build_prompts(config, train, held_out, encoder, limit)
    check_rewards(config, prompts.train[0].columns)
    return Plan(config, prompts, model.base_size, trainable)


def _prompt_limit(config: Config, context: int | None, seq2seq: bool) -> int:
    if context is None:
        return config.data.max_prompt_tokens
    new_tokens = config.rollout.max_new_tokens
    if new_tokens >= context:
        raise InputError(
            f"rollout.max_new_tokens is {new_tokens}, but {config.model.name} holds only "
            f"{context} tokens in all"
        )
    return min(config.data.max_prompt_tokens, context if seq2seq else context - new_tokens)
