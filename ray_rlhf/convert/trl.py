"""The YAML files of TRL's commands, such as `trl grpo`, and of its scripts for ORPO and CPO."""

from ray_rlhf.convert import arguments, sources, trl_trainers
from ray_rlhf.convert.draft import Draft
from ray_rlhf.convert.trl_trainers import ALGORITHMS, LOSSES, ONLINE, WITH_DROPOUT
from ray_rlhf.core.errors import InputError

# The file does not name its trainer, but these settings exist only in some.
_ONLY_IN = {
    "sft": "packing dataset_text_field assistant_only_loss completion_only_loss max_seq_length",
    "dpo": "f_divergence_type loss_weights ld_alpha use_weighting rpo_alpha",
    "cpo": "cpo_alpha simpo_gamma",
    "dpo cpo": "label_smoothing",
    "kto": "desirable_weight undesirable_weight",
    "dpo kto": "precompute_ref_log_probs",
    "grpo": "scale_rewards importance_sampling_level entropy_coef top_entropy_quantile",
    "rloo": "normalize_advantages reward_clip_range",
    "reward": "center_rewards_coefficient",
    "grpo rloo": "num_generations reward_funcs reward_model_name_or_path reward_weights use_vllm "
    "temperature num_iterations epsilon generation_batch_size steps_per_generation",
    "dpo kto orpo cpo grpo rloo": "beta max_prompt_length max_completion_length",
    "sft dpo kto orpo cpo reward": "max_length",
}
# These belong to trainers that are not converted.
_OTHER_TRAINERS = {
    "teacher_model_name_or_path lmbda seq_kd": "distillation, which differs from our distill",
    "num_ppo_epochs total_episodes sft_model_path": "PPO; start from the recipe ppo_sentiment",
    "reward_model_path missing_eos_penalty judge": "online DPO or PPO",
    "step_separator train_on_last_step_only": "a process reward model",
    "min_density_ratio max_density_ratio prompt_sample_size": "BCO",
}
_LEARNING_RATES = {"sft": 2e-5, "reward": 1e-4}  # and 1e-6 for the others


def recognises(draft: Draft) -> bool:
    return bool(draft.peek("model_name_or_path"))


def fill(draft: Draft, trainer: str | None = None) -> None:
    trainer = _trainer(draft, trainer)
    draft.assume(learning_rate=_LEARNING_RATES.get(trainer, 1e-6))
    arguments.start(draft, ALGORITHMS[trainer])
    _model(draft)
    if draft.flag("use_peft"):
        drops_out = not draft.flag("disable_dropout", trainer not in WITH_DROPOUT)
        arguments.lora(draft, trainer in ONLINE, drops_out)
        draft.take("lora_task_type")
    else:
        arguments.no_lora(draft)
    _data(draft)
    _limits(draft, trainer)
    if trainer == "sft":
        _masks(draft)
    trl_trainers.fill(draft, trainer)
    arguments.trackers(draft)
    for name in draft.group("env"):
        draft.leave(f"env.{name}", "export it in the shell")
    draft.check()


def _trainer(draft: Draft, given: str | None) -> str:
    """The one that was given, or else the only one that has all the file's settings."""
    for keys, other in _OTHER_TRAINERS.items():
        for key in filter(draft.peek, keys.split()):
            raise draft.refuse(key, f"it is a setting of TRL's trainer for {other}")
    owners = {
        key: trainers.split()
        for trainers, keys in _ONLY_IN.items()
        for key in keys.split()
        if key in draft.theirs
    }
    if given:
        for key in (key for key, trainers in owners.items() if given not in trainers):
            draft.to_fix(f"{key} is for {' or '.join(owners[key])}; is --trainer {given} right?")
        return given
    if loss := trl_trainers.loss_type(draft):
        owners["loss_type"] = [name for name, losses in LOSSES.items() if loss in losses]
        if not owners["loss_type"]:
            raise draft.refuse("loss_type", "we have no such loss")
    fitting = [name for name in ALGORITHMS if all(name in own for own in owners.values())]
    if len(fitting) != 1:
        *others, last = fitting or ALGORITHMS
        reason = "" if fitting else f", and none has all of {', '.join(owners)}"
        raise InputError(
            f"a TRL config does not name its trainer{reason}; add --trainer with "
            f"{', '.join(others)} or {last}"
        )
    draft.notes.append(f"The trainer is {fitting[0]}: no other has {' with '.join(owners)}.")
    return fitting[0]


def _model(draft: Draft) -> None:
    draft.carry({"chat_template_path": "model.chat_template", "eos_token": "model.eos_token"})
    for key in ("dtype", "torch_dtype", "model_init_kwargs.dtype", "model_init_kwargs.torch_dtype"):
        if draft.take_if(key, "auto", "float32", "bfloat16", "float16"):
            draft.put("model.dtype", draft.peek(key))
    for key in ("revision", "trust_remote_code"):
        draft.carry({f"model_init_kwargs.{key}": f"model.{key}"})
    arguments.quantization(draft)
    if draft.flag("activation_checkpointing"):
        draft.put("learner.activations", "recompute")
    # These are added by the scripts of open-r1 and the alignment handbook.
    draft.carry({"system_prompt": "data.system_prompt"})
    draft.carry({"dataset_prompt_column": "data.columns.prompt"})
    if draft.take("chat_template"):
        draft.to_fix("save chat_template as a Jinja file, and give that as model.chat_template.")
    draft.lack("tokenizer_name_or_path dataset_mixer dataset_mixture")


def _data(draft: Draft) -> None:
    path, subset = draft.take("dataset_name"), draft.take("dataset_config")
    split, held_out = draft.take("dataset_train_split"), draft.take("dataset_test_split", "test")
    strategy = draft.take("eval_strategy", draft.take("evaluation_strategy", "no"))
    evaluates = strategy not in ("no", False)
    if mixture := draft.take("datasets"):  # TRL then ignores dataset_name
        _mixture(draft, mixture)
        if evaluates:
            arguments.held_out_share(draft, "test_split_size")
    elif path:
        source = sources.located(draft, path, {"subset": subset, "split": split})
        sources.put_sources(draft, "train", [source])
        if evaluates:
            source = sources.located(draft, path, {"subset": subset, "split": held_out})
            sources.put_sources(draft, "eval", [] if sources.is_file(path) else [source])
    else:
        sources.put_sources(draft, "train", [])


def _mixture(draft: Draft, entries: list[dict[str, object]]) -> None:
    mixed = []
    for entry in map(dict, entries):
        found = sources.from_load_dataset(draft, entry)
        if (fraction := entry.get("fraction")) is not None:
            found = [source | {"weight": fraction} for source in found]
            draft.notes.append("With weights, an epoch repeats small sets; TRL cut the large ones.")
            if found[1:]:
                draft.to_fix("each of a set's data_files has its whole fraction; divide it.")
        if entry.get("columns"):
            draft.notes.append("No columns are removed: a row's format is told from all of them.")
        mixed += found
    sources.put_sources(draft, "train", mixed)


def _limits(draft: Draft, trainer: str) -> None:
    if limit := draft.take("max_prompt_length"):
        draft.ours["data"] |= {"max_prompt_tokens": limit, "truncate": "left"}
    if trainer in ONLINE:
        return
    draft.carry({"max_completion_length": "data.max_response_tokens"})
    key = "max_seq_length" if "max_seq_length" in draft.theirs else "max_length"
    if key not in draft.theirs:
        draft.notes.append("Rows are trained whole, where TRL's default limit is 1,024 tokens.")
    keeps_end = draft.take("truncation_mode") == "keep_end" or limit
    side = "left" if keeps_end else "right"
    arguments.length_limit(draft, key, "drop" if trainer == "reward" else side)


def _masks(draft: Draft) -> None:
    if (column := draft.take("dataset_text_field", "text")) != "text":
        draft.put("data.columns.text", column)
    draft.lack(completion_only_loss=True)
    if not draft.flag("assistant_only_loss"):
        draft.notes.append("In a conversation, only the assistant's turns are in the loss.")
