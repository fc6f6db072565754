"""Everything that can be checked and decided about a run before any weights are loaded."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ray_rlhf.algorithms.base import Algorithm
from ray_rlhf.algorithms.custom import custom_class
from ray_rlhf.config.algorithms import CustomSettings
from ray_rlhf.config.base import with_values
from ray_rlhf.config.limits import NO_SAMPLES, Limits
from ray_rlhf.config.model import Headers
from ray_rlhf.config.settings import Config
from ray_rlhf.config.to_specs import LearnerOptions, adapter_spec, length_spec
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.hardware import Hardware
from ray_rlhf.core.internals.peft import unloadable
from ray_rlhf.data.encoding import Encoder
from ray_rlhf.data.placeholders import Placeholders
from ray_rlhf.data.split import Split
from ray_rlhf.data.tokenized import TokenizedData, tokenize_data
from ray_rlhf.envs.codec import EpisodeCodec
from ray_rlhf.envs.schemas import describe
from ray_rlhf.models.adapter_model import AdapterModel
from ray_rlhf.models.experts import expert_weights, has_other_experts
from ray_rlhf.models.loading.base import Base, base_skeleton
from ray_rlhf.models.loading.classes import context_length, placeholder_ids
from ray_rlhf.models.modules import UNLOADABLE, branch_blocks, decoder_blocks
from ray_rlhf.models.quantization.formats import stored_format
from ray_rlhf.models.quantization.weights import quantized_experts
from ray_rlhf.models.sizes import recurrent_blocks
from ray_rlhf.planning.auto import resolve
from ray_rlhf.planning.cache_size import check_cache_size
from ray_rlhf.planning.compiling import repaying
from ray_rlhf.planning.lengths import Lengths
from ray_rlhf.planning.special_tokens import lacks_rows, special_tokens
from ray_rlhf.planning.teacher import with_teacher_placed
from ray_rlhf.rewards.gold import with_gold_checked
from ray_rlhf.rewards.scorer import check_rewards
from ray_rlhf.store.finished import is_run, quantized_run
from ray_rlhf.text.tokenizer import end_tokens, load_tokenizer


@dataclass(frozen=True)
class Plan:
    """A checked config with its tokenised data. It is all that the training loop is given."""

    config: Config
    data: TokenizedData
    limits: Limits  # of what it samples
    base_size: int
    trainable_size: int
    trained_width: int  # the hidden size times the number of blocks that train
    fusable_width: int  # the same for the blocks that torch.compile could fuse in the learner
    blocks: int  # that it could fuse in a decode step, so none in a seq2seq model
    added_tokens: list[str]
    base_name: str  # the base model as the user named it, since a worker may load a copy
    notes: list[str]
    choices: dict[str, Any] = field(default_factory=dict)  # what each `auto` became
    measures_kl: bool = False  # at each step, even with no KL penalty; a sweep may rank by it
    depths: tuple[int, ...] | None = None  # in a sweep, its trials' `model.num_layers_unfrozen`
    assumed: Lengths | None = None  # of every row, in place of the data's; only `plan` sets it
    context: int = sys.maxsize  # the most tokens that the model takes in one sequence

    @property
    def learner_options(self) -> LearnerOptions:
        first_epoch = 0 if self.depths else self.config.steps_per_epoch(len(self.data.train))
        moments = self.data.reward_moments
        return LearnerOptions(self.measures_kl, moments, self.depths or (), first_epoch)

    def resolved(self, hardware: Hardware, gpus: int) -> Self:
        config, choices = resolve(
            self.config,
            rows=len(self.data.train),
            cuda=hardware.cuda,
            native_bfloat16=hardware.native_bfloat16,
            gpus=gpus,
            trained_width=self.trained_width,
            host_gb=hardware.host_gb,
            in_sweep=self.depths is not None,
        )
        if self.blocks and self.data.train:
            sizes = self.limits.expected.response, self.blocks, self.fusable_width
            compiled = repaying(config, self.data, *sizes, hardware.cuda)
            config, choices = with_values(config, compiled), choices | compiled
        return replace(self, config=config, choices=choices)

    def describe(self, steps: bool = True) -> list[str]:
        """Without `steps`, it is for a user's own loop, which decides those itself."""
        config = self.config
        total = self.base_size + (self.trainable_size if config.lora else 0)
        batch = f"{config.rows_per_step(len(self.data.train))} rows"
        if config.online:
            batch = (
                f"{config.train.batch_size} samples = "
                f"{config.prompts_per_step} prompts × {config.group_size}"
            )
        lines = [
            f"{config.algorithm.name} on {config.model.name}: "
            f"{self.trainable_size:,} of {total:,} parameters are trainable",
        ]
        if self.data.train or self.data.held_out:
            lines += self.data.describe()
        if steps:
            lines.append(f"{config.train.steps} steps of {batch}")
        lines += self.notes
        if config.model.headers:
            lines.append("The tokenizer has no chat template, so turns go under model.headers")
        if self.added_tokens:
            lines.append(f"Added to the vocabulary: {' '.join(self.added_tokens)}")
        if choices := [f"{k}={v}" for k, v in self.choices.items() if steps or k != "train.steps"]:
            lines.append(f"auto: {', '.join(choices)}")
        return lines


def make_plan(
    config: Config, split: Split, tokens_path: Path, data: TokenizedData | None = None
) -> Plan:
    """Check the config against the model's shapes, and tokenise unless `data` is given."""
    given = config
    own = custom_class(config.algorithm) if isinstance(config.algorithm, CustomSettings) else None
    config = with_headers(config, split.conversational)
    base = base_skeleton(config.model, config.classifies)
    if "strftime_now" not in str(base.tokenizer.chat_template):
        config = with_values(config, {"data.template_date": None})
    notes = [] if config.lora else ["LoRA is off (lora: null), so the blocks' own weights train"]
    if config.lora and config.corrects and _start_is_corrected(config, base):
        notes.append(
            f"lora.init: {config.lora.init} is not used, as the starting adapter allows for it"
        )
        config = config.model_copy(
            update={"lora": config.lora.model_copy(update={"init": "default"})}
        )
    if base.start.lora_weights and not config.model.adapter:
        notes.append("The run starts from the adapter in the model's loftq_init folder")
    if own and getattr(config.algorithm, "kl_coef", 0) and own.loss is not Algorithm.loss:
        notes.append(f"{own.__name__} has its own loss, so kl_coef applies only if that uses it")
    if config.distills:
        config = with_teacher_placed(config, base)
        shared = "The teacher is an adapter on the learner's base, and needs no second copy"
        notes.append("The teacher runs in the scorer" if config.scorer_has_teacher else shared)
    _check_critic_init(config)
    model = AdapterModel(base, adapter_spec(config), learning=True)
    notes += _storage_notes(base, config)
    notes += [*_expert_notes(model, config), *peft_notes(model, config)]
    if data is None:
        data = tokenize_split(config, base, split, tokens_path)
    tokens = special_tokens(config, base, data)
    if lacks_rows(base, tokens):
        given = with_values(given, {"model.special_tokens": tokens})
        return make_plan(given, split, tokens_path, data)
    config = with_values(config, {"model.special_tokens": tokens})
    if data.train or data.held_out:  # a user's own loop may have no rows yet
        check_rewards(config, data.columns)
    config, limits = with_longest_prompt(config, data.longest_prompt), NO_SAMPLES
    if "rollout" in config.roles:
        seq2seq = base.model.config.is_encoder_decoder
        limits = Limits.of(length_spec(config), context_length(base.model.config), seq2seq)
        if not seq2seq:  # which has no paged cache
            check_cache_size(config, data.longest_prompt, limits)
    trainable = sum(tensor.numel() for tensor in model.trained())
    added = base.tokenizer.convert_ids_to_tokens(list(base.added))
    trained = len(branch_blocks(base.model, config.model.num_layers_unfrozen))
    width = trained * base.model.config.get_text_config().hidden_size
    depth = len(decoder_blocks(base.model))
    blocks = 0 if base.model.config.is_encoder_decoder else depth
    sizes = (
        model.base_size,
        trainable,
        width,
        width * (depth - recurrent_blocks(base.model)) // depth,
        blocks,
    )
    context = context_length(base.model.config) or sys.maxsize
    return Plan(config, data, limits, *sizes, added, config.model.name, notes, context=context)


def tokenize_split(config: Config, base: Base, split: Split, tokens_path: Path) -> TokenizedData:
    train = with_gold_checked(config, split.train()) if config.online else split.train()
    held_out = list(with_gold_checked(config, split.eval))
    return tokenize_data(config, encoder_of(base, config), train, held_out, tokens_path)


def _check_critic_init(config: Config) -> None:
    critic = config.algorithm.parts.critic
    if not (critic and critic.init):
        return
    if (run := quantized_run(critic.init.name)) and run.config.corrects:
        raise InputError(
            f"{critic.init.setting}: {critic.init.name} holds a correction for quantisation, "
            "which would add to the policy's; train it with lora.init: default"
        )


def _storage_notes(base: Base, config: Config) -> list[str]:
    """Say what becomes of a checkpoint that is stored quantised."""
    if not (stored := stored_format(base.model.config, config.model.name)):
        return []
    held = "are unpacked to model.dtype, and take as much memory as a plain checkpoint's"
    if config.lora and stored.is_kept(config.model):
        held = "stay so in its linear layers"
    elif config.model.quantization != "none":
        held = f"are unpacked, and quantised again to {config.model.quantization}"
    return [f"The base's weights are stored in {stored.name}, and {held}"]


def _expert_notes(model: AdapterModel, config: Config) -> list[str]:
    """Fused experts are most of a mixture's weights, so say what happens to them."""
    if not config.lora:
        return []
    if has_other_experts(model.model):
        return ["This architecture's fused experts are neither quantised nor adapted"]
    if not expert_weights(model.model):
        return []
    stored = "not quantised"
    if quantized_experts(model.model, config.model):
        stored = f"quantised to {config.model.quantization}"
    adapted = "frozen; lora.expert_rank would adapt them"
    if config.lora.expert_rank:
        adapted = f"adapted at rank {config.lora.expert_rank}"
    return [f"The mixture's experts are {stored}, and {adapted}"]


def peft_notes(model: AdapterModel, config: Config) -> list[str]:
    """Warn if PEFT will not load the result. A new run may not name such a layer as a target."""
    start = model.adapters["start"]
    refused = sorted(unloadable(model.model, [*model.adapters.get("policy", ()), *start]))
    if not (config.lora and refused):
        return []
    for target in config.lora.targets if isinstance(config.lora.targets, list) else ():
        named = [path for path in refused if f".{path}".endswith(f".{target}")]
        if named and not (config.train.resume and is_run(config.output_dir)):
            raise InputError(
                f"lora.targets: '{target}' matches {named[0]}, which cannot be adapted, as "
                f"{UNLOADABLE}"
            )
    return [f"The result needs `export`: it adapts {refused[0]}, and {UNLOADABLE}"]


def _start_is_corrected(config: Config, base: Base) -> bool:
    """Whether the starting adapter was made for the quantised base, and needs no correction."""
    if not config.model.adapter:
        return bool(base.start.lora_weights)
    run = quantized_run(config.model.adapter)
    return run is not None and run.config.model.quantization == config.model.quantization


def with_longest_prompt(config: Config, tokens: int) -> Config:
    """Tells the samplers what to size their caches for."""
    return config.model_copy(update={"data": config.data.with_longest_prompt(tokens)})


def with_headers(config: Config, conversational: bool) -> Config:
    """Resolve `model.headers`: `auto` needs conversations, and a tokenizer with no template."""
    bare = config.model.model_copy(update={"headers": None})
    headers = config.model.headers
    if headers == "auto":
        headers = Headers() if conversational else None
    if headers and not load_tokenizer(bare).chat_template:
        bare.headers = headers
    return config.model_copy(update={"model": bare})


def encoder_of(base: Base, config: Config) -> Encoder:
    seq2seq, context = base.model.config.is_encoder_decoder, context_length(base.model.config)
    if context and config.classifies:  # an encoder may reserve some positions for padding
        context = min(context, base.tokenizer.model_max_length)
    tools = _checked_tools(base, config) if config.env else None
    placeholders = Placeholders(base.tokenizer, config.model, placeholder_ids(base.model.config))
    return Encoder(base.tokenizer, config.data, seq2seq, context, tools, placeholders)


def _checked_tools(base: Base, config: Config) -> list[dict[str, Any]]:
    """The schemas of `env`'s tools, once it is clear that this model can have episodes."""
    assert config.env
    tools, has_reward = describe(config.env)
    if "rollout" not in config.roles:
        return tools
    if base.model.config.is_encoder_decoder:
        raise InputError(f"env: episodes need a causal model, and {config.model.name} is seq2seq")
    if not base.tokenizer.chat_template:
        raise InputError("env: episodes need a chat template; set model.chat_template")
    rewarded = has_reward or any(not reward.eval_only for reward in config.rewards)
    if config.online and not (rewarded or config.distills):
        raise InputError(
            f"rewards: {config.algorithm.name} needs at least one, as the environment has no "
            "`get_reward` or `step`"
        )
    ends = end_tokens(base.tokenizer, base.model)
    EpisodeCodec(config.env, config.data, base.tokenizer, ends).check(tools)
    return tools
