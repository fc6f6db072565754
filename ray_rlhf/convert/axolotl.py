"""axolotl's configs. The algorithm is SFT, unless `rl` or `reward_model` names another."""

import re
from collections.abc import Sequence
from typing import Any

from ray_rlhf.config.syntax import Raw
from ray_rlhf.convert import arguments, sources, trl_trainers
from ray_rlhf.convert.draft import Draft
from ray_rlhf.convert.trl_trainers import ALGORITHMS, ONLINE, WITH_DROPOUT
from ray_rlhf.text.conversation import REASONING_KEYS, ROLES

# The TRL trainer that each `rl` runs, and the loss that it fixes.
_RL: dict[str, tuple[str, str | None]] = {name: (name, None) for name in ("dpo", "orpo", "kto")}
_RL |= {"ipo": ("dpo", "ipo"), "simpo": ("cpo", "simpo"), "grpo": ("grpo", None)}
_OTHER_TRAINERS = "process_reward_model trainer_cls kd_trainer diffusion relora"
# TRL's name for each of axolotl's.
_NAMES = {
    "model_name_or_path": "base_model",
    "model_revision": "revision_of_model",
    "per_device_train_batch_size": "micro_batch_size",
    "num_train_epochs": "num_epochs",
    "lr_scheduler_type": "lr_scheduler",
    "optim": "optimizer",
    "packing": "sample_packing",
    "use_rslora": "peft_use_rslora",
    "use_dora": "peft_use_dora",
    "use_bnb_nested_quant": "bnb_config_kwargs.bnb_4bit_use_double_quant",
    "bnb_4bit_quant_type": "bnb_config_kwargs.bnb_4bit_quant_type",
    "run_name": "wandb_name",
    "vllm_tensor_parallel_size": "vllm.tensor_parallel_size",
    **{key: f"dpo_{key}" for key in ("label_smoothing", "use_weighting", "loss_weights")},
    **{key: f"kto_{key}" for key in ("desirable_weight", "undesirable_weight")},
}
_LACKING = (
    "train_on_inputs tokens added_tokens_overrides special_tokens.additional_special_tokens "
    "unfrozen_parameters peft peft_layers_to_transform peft_layer_replication "
    "peft_trainable_token_indices lora_rank_pattern lora_alpha_pattern lisa_n_layers qat gptq "
    "embedding_lr embedding_lr_scale lr_groups cosine_min_lr_ratio cosine_constant_lr_ratio "
    "lr_quadratic_warmup jagged_restart_steps use_eaft use_onebitllms reinit_weights "
    "dataset_exact_deduplication dataset_shard_num overrides_of_model_config "
    "model_config min_sample_len trl.rollout_func trl.replay_buffer_size"
)
_SPEED_PLUGINS = re.compile(
    r"axolotl\.integrations\.(liger|cut_cross_entropy|kernels|expert_parallel|swanlab|lm_eval)\..*"
)
# The types of data set whose rows we read, with their column for each of ours.
_TYPES: dict[str, dict[str, str]] = {
    r"chat_template(\.(default|argilla|argilla_chat))?|passthrough\.default": {},
    r"alpaca(:\w+)?|alpaca_chat|gpteacher|sharegpt|completion|pretrain": {},
    r"(chatml|llama3)\.(default|argilla|argilla_chat|intel|prompt_pairs|ultra)": {},
    r"(chatml|llama3)\.icr|bradley_terry\.chat_template": {"prompt": "input"},
}
_FIELDS = {
    "messages": "field_messages",
    "chosen": "field_chosen",
    "rejected": "field_rejected",
    "tools": "field_tools",
    "text": "field",
}
# A data set's other settings, with the values at which they match our reading.
_AS_OURS: dict[str, Sequence[Any]] = {
    "message_field_role": ["role", "from"],
    "message_field_content": ["content", "value"],
    "message_property_mappings": [
        {"role": "role", "content": "content"},
        {"role": "from", "content": "value"},
    ],
    "roles_to_train": [["assistant"], ["gpt"], ["assistant", "gpt"], ["gpt", "assistant"]],
    "train_on_eos": ["turn"],
    "train_on_eot": ["turn"],
    "chat_template": ["tokenizer_default"],
    "ds_type": ["json", "csv", "parquet", "text"],
    "field_thinking": REASONING_KEYS,
    "template_thinking_key": REASONING_KEYS,  # each template gets the key that it reads
    "revision": ["main"],
}


def recognises(draft: Draft) -> bool:
    keys = ("datasets", "pretraining_dataset", "rl")
    return bool(draft.peek("base_model")) and any(map(draft.peek, keys))


def fill(draft: Draft) -> None:
    draft.rename(_NAMES)
    trainer = _trainer(draft)
    arguments.start(draft, ALGORITHMS[trainer])
    _defaults(draft)
    _model(draft, trainer)
    _data(draft, trainer)
    trl_trainers.fill(draft, trainer)
    draft.take_if("packing", False)
    _tracking(draft)
    draft.carry({"early_stopping_patience": "train.patience"})
    draft.lack(_LACKING, peft_init_lora_weights=True, num_labels=1)
    for plugin in draft.take("plugins", []):
        if not _SPEED_PLUGINS.fullmatch(plugin):
            draft.to_fix(f"the plugin {plugin} has no counterpart, so the run may differ.")
    draft.check()


def _trainer(draft: Draft) -> str:
    for key in _OTHER_TRAINERS.split():
        if draft.take(key) or any(draft.group(key).values()):
            raise draft.refuse(key, "it trains in a way that we do not have")
    method = draft.take("rl")
    if draft.flag("reward_model"):
        return "reward"
    if not method:
        return "sft"
    if method not in _RL:
        raise draft.refuse("rl", f"of axolotl's algorithms, we have {', '.join(_RL)}")
    trainer, loss = _RL[method]
    # axolotl hands the section `trl` to TRL's GRPO, and takes only `beta` from it for the others.
    names = [key for key in draft.theirs if key.startswith("trl.")] if trainer in ONLINE else []
    draft.rename({name.split(".")[1]: ".".join(name.split(".")[:2]) for name in names})
    betas = (key for key in ("trl.beta", "rl_beta", "orpo_alpha") if draft.peek(key) is not None)
    draft.rename({"beta": next(betas, "rl_beta")})
    if method == "dpo":
        draft.rename({"loss_type": "dpo_loss_type"})
    draft.assume(loss_type=loss)
    return trainer


def _defaults(draft: Draft) -> None:
    draft.assume(
        per_device_train_batch_size=1,
        num_train_epochs=1,
        lr_scheduler_type="cosine",
        lora_dropout=0,
        use_bnb_nested_quant=True,
        max_completion_length=None,
    )
    if draft.peek("warmup_steps") is None:
        draft.assume(warmup_ratio=0.03)
    else:
        draft.replace("warmup_ratio", None)
    if total := draft.take("batch_size"):
        micro_batch = int(draft.peek("per_device_train_batch_size"))
        draft.assume(gradient_accumulation_steps=int(total) // micro_batch)
    draft.leave("evals_per_epoch", "set eval.every, in steps")
    draft.leave("saves_per_epoch", "set train.checkpoint_every, in steps")


def _model(draft: Draft, trainer: str) -> None:
    for key in ("model_type", "tokenizer_type", "processor_type"):  # told from the model
        draft.take(key)
    draft.leave("image_size", "set the model's own option in model.processor")
    draft.lack(tokenizer_config=draft.peek("base_model"))
    draft.carry({"special_tokens.eos_token": "model.eos_token"})
    arguments.quantization(draft)
    adapter = draft.take("adapter")
    if not adapter:
        arguments.no_lora(draft)
    elif adapter in ("lora", "qlora"):
        if draft.flag("lora_target_linear"):
            draft.replace("lora_target_modules", "all")
        arguments.lora(draft, trainer in ONLINE, trainer in WITH_DROPOUT)
    else:
        raise draft.refuse("adapter", "our only adapter is LoRA")
    if earlier := draft.take("lora_model_dir"):
        arguments.earlier_adapter(draft, earlier, trains_on=True)

    template, jinja = draft.take("chat_template", "tokenizer_default"), "chat_template_jinja"
    if re.fullmatch(r"\S+\.(jinja2?|j2)", draft.peek(jinja, "")):
        draft.carry({jinja: "model.chat_template"})
    elif draft.take(jinja):
        draft.to_fix(f"save {jinja} as a file, and give that as model.chat_template.")
    elif template != "tokenizer_default":
        draft.notes.append(
            f"The tokenizer's own chat template is used. If it is not axolotl's {template}, set "
            "model.chat_template."
        )


def _data(draft: Draft, trainer: str) -> None:
    given = draft.take("datasets") or draft.take("pretraining_dataset", [])
    entries = [{"path": given, "type": "pretrain"}] if isinstance(given, str) else given
    for key, listed in ("train", entries), ("eval", draft.take("test_datasets", [])):
        found = [source for entry in listed for source in _sources(draft, entry)]
        sources.put_sources(draft, key, found)
    arguments.held_out_share(draft, "val_set_size")
    draft.carry({"default_system_message": "data.system_prompt"})
    for key, value in draft.group("chat_template_kwargs").items():
        draft.put(f"data.chat_template_kwargs.{key}", value)

    strategy = draft.take("excess_length_strategy")
    if trainer in ONLINE:  # axolotl filters no prompts
        draft.take("sequence_len")
    elif entries and all(entry.get("type") in ("completion", "pretrain") for entry in entries):
        draft.put("data.format", "raw_text")
        draft.leave("sequence_len", "text is split into chunks of data.chunk_chars characters")
    else:
        arguments.length_limit(draft, "sequence_len", "right" if strategy == "truncate" else "drop")
        draft.put("data.max_dropped", 0 if strategy == "raise" else None)


def _sources(draft: Draft, given: Raw) -> list[Raw]:
    entry = {key: value for key, value in given.items() if value is not None}
    path = entry["path"]
    found = sources.from_load_dataset(draft, entry)
    columns = {ours: entry.pop(theirs, None) for ours, theirs in _FIELDS.items()}
    columns["text"] = entry.pop("text_column", columns["text"])
    kind = entry.pop("type", None)
    if isinstance(kind, dict):
        columns |= _own_type(draft, path, kind)
    elif kind:
        known = [names for pattern, names in _TYPES.items() if re.fullmatch(pattern, kind)]
        if not known:
            draft.to_fix(
                f"{path}: the type {kind} is code that does not run here; give its rows one of our "
                "formats, with `columns` or `prompt_template`."
            )
        elif kind.startswith(("alpaca", "gpteacher")):
            draft.notes.append("Alpaca rows get the chat template, and not axolotl's own wording.")
        columns |= known[0] if known else {}
    roles = entry.get("roles", {})
    if all(ROLES.get(name) == role for role, names in roles.items() for name in names):
        entry.pop("roles", None)
    for key, value in entry.items():
        if value is not False and value not in _AS_OURS.get(key, ()):
            draft.to_fix(f"{path}: {key}: {value} has no counterpart, so the run will differ.")
    return [sources.with_columns(source, columns) for source in found]


def _own_type(draft: Draft, path: str, kind: Raw) -> Raw:
    """The columns that a `type` lists. Its format strings are not carried over."""
    columns = {}
    for key, value in kind.items():
        if key.startswith("field_"):
            columns[key.removeprefix("field_")] = value
        elif value:
            draft.to_fix(
                f"{path}: the type's {key} {value!r} is left out. Rows get the chat template; see "
                "data.prompt_template and data.system_prompt."
            )
    return columns


def _tracking(draft: Draft) -> None:
    project, experiment = draft.take("wandb_project"), draft.take("mlflow_experiment_name")
    used = {
        "wandb": draft.flag("use_wandb") or project,
        "mlflow": draft.flag("use_mlflow") or experiment,
        "tensorboard": draft.flag("use_tensorboard"),
    }
    draft.put("tracking.to", [name for name, is_used in used.items() if is_used] or None)
    draft.put("tracking.project", project or experiment)
