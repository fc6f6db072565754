"""The YAML files of TRL's commands: `trl grpo`, `rloo`, `sft`, `dpo`, `kto` and `reward`.

TRL's defaults are written out wherever ours differ. TRL counts optimiser updates, where an online
step of ours is a whole generation batch.
"""

import math

from pydantic import TypeAdapter

from ray_rlhf.config.loading import load_config
from ray_rlhf.config.vllm import check_vllm_settings
from ray_rlhf.convert.draft import Draft
from ray_rlhf.errors import InputError

TRAINERS = ("sft", "dpo", "grpo", "rloo", "reward", "kto")  # the first that fits is assumed
_ONLINE = {"grpo", "rloo"}
# The file does not name its trainer, but these settings exist only in some.
_ONLY_IN = {
    "sft": "packing dataset_text_field assistant_only_loss completion_only_loss",
    "dpo": "label_smoothing f_divergence_type",
    "kto": "desirable_weight undesirable_weight",
    "dpo kto": "precompute_ref_log_probs",
    "grpo": "scale_rewards importance_sampling_level",
    "rloo": "normalize_advantages reward_clip_range",
    "reward": "center_rewards_coefficient",
    "grpo rloo": "num_generations reward_funcs reward_model_name_or_path reward_weights use_vllm "
    "temperature num_iterations epsilon generation_batch_size steps_per_generation",
    "dpo kto grpo rloo": "beta max_prompt_length max_completion_length",
    "sft dpo kto reward": "max_length",
}
_LEARNING_RATES = {"sft": 2e-5, "reward": 1e-4}  # and 1e-6 for the others
# Each `loss_type` that we have, with the algorithm's settings for it.
_LOSSES: dict[str, dict[str, dict[str, str]]] = {
    "sft": {"nll": {}},
    "dpo": {"sigmoid": {}, "ipo": {"loss": "ipo"}},
    "kto": {"kto": {}},
    "grpo": {
        "dapo": {},
        "bnpo": {},
        "grpo": {"aggregation": "sequence"},
        "dr_grpo": {"aggregation": "constant"},
        "cispo": {"loss": "cispo"},
        "sapo": {"loss": "sapo", "aggregation": "sequence"},
    },
}
_SCHEDULES = {name: name for name in ("constant", "linear", "cosine")}
_SCHEDULES["constant_with_warmup"] = "constant"
_COMMON = {
    "output_dir": "output_dir",
    "model_name_or_path": "model.name",
    "trust_remote_code": "model.trust_remote_code",
    "chat_template_path": "model.chat_template",
    "eos_token": "model.eos_token",
    "max_prompt_length": "data.max_prompt_tokens",
    "weight_decay": "train.weight_decay",
    "max_grad_norm": "train.max_grad_norm",
    **{name: f"train.{name}" for name in ("adam_beta1", "adam_beta2", "adam_epsilon")},
    "save_total_limit": "train.keep_checkpoints",
    "run_name": "tracking.name",
}
_SAMPLING = {
    "temperature": "rollout.temperature",
    "top_p": "rollout.top_p",
    "top_k": "rollout.top_k",
    "epsilon": "algorithm.clip",
    "epsilon_high": "algorithm.clip_high",
    "mask_truncated_completions": "algorithm.mask_truncated",
}


def recognises(draft: Draft) -> bool:
    return bool(draft.peek("model_name_or_path"))


def fill(draft: Draft, trainer: str | None = None) -> None:
    trainer = trainer or _guess_trainer(draft)
    name = "reward_model" if trainer == "reward" else trainer
    draft.ours |= {"model": {}, "lora": None, "data": {}, "algorithm": {"name": name}}
    draft.put("seed", draft.take("seed", 42))
    draft.carry(_COMMON)
    _model(draft)
    _lora(draft, trainer)
    _data(draft)
    batch = int(draft.take("per_device_train_batch_size", 8))
    update = batch * int(draft.take("gradient_accumulation_steps", 1))
    draft.notes.append("train.batch_size is for one process: multiply it by the GPUs that TRL had.")
    if trainer in _ONLINE:
        updates = _online(draft, trainer, batch, update)
        _rewards(draft)
    else:
        updates = 1
        draft.put("train.batch_size", update)
        _offline(draft, trainer)
    _training(draft, trainer, updates)
    _loss(draft, trainer)
    if trainer in _ONLINE:
        _vllm(draft)
    draft.check()


def _vllm(draft: Draft) -> None:
    """Settings that vLLM cannot honour keep the native sampler."""
    if not _flag(draft, "use_vllm"):
        return
    try:
        check_vllm_settings(load_config(draft.ours, ["rollout.engine=vllm"]))
    except InputError as error:
        draft.leave("use_vllm", str(error))
        return
    draft.put("rollout.engine", "vllm")
    draft.take("vllm_mode")  # it shares the learner's GPUs if there are no others
    draft.carry({"vllm_tensor_parallel_size": "rollout.vllm.tensor_parallel"})
    if not _flag(draft, "vllm_importance_sampling_correction", True):
        draft.put("algorithm.importance", "none")


def _loss(draft: Draft, trainer: str) -> None:
    losses, algorithm = _LOSSES.get(trainer, {}), draft.ours["algorithm"]
    for name, settings in losses.items():
        if draft.take_if("loss_type", name, [name]):
            algorithm |= settings
    if draft.peek("loss_type") and "loss_type" in draft.left:
        draft.notes.append(f"To fix: there is no loss_type {draft.peek('loss_type')} here.")
    if trainer != "grpo":
        return
    if algorithm.get("loss") == "cispo":  # TRL's cap is `epsilon_high`, or else `epsilon`
        algorithm["cispo_cap"] = algorithm.pop("clip_high", None) or algorithm.get("clip", 0.2)
    if algorithm.get("loss") == "sapo":
        draft.put("algorithm.sapo_tau_positive", draft.take("sapo_temperature_pos"))
        draft.put("algorithm.sapo_tau_negative", draft.take("sapo_temperature_neg"))
    if "loss" not in algorithm and draft.take_if("importance_sampling_level", "sequence"):
        algorithm["loss"] = "gspo"
    draft.take_if("importance_sampling_level", "token")
    draft.put("algorithm.entropy_coef", draft.take("entropy_coef"))


def _guess_trainer(draft: Draft) -> str:
    fitting = list(TRAINERS)
    for trainers, keys in _ONLY_IN.items():
        if draft.theirs.keys() & keys.split():
            fitting = [one for one in fitting if one in trainers.split()] or fitting
    if "loss_type" in draft.theirs and "grpo" in fitting and "dpo" not in fitting:
        fitting = ["grpo"]
    named = [one for one in fitting if str(draft.peek("loss_type")) in _LOSSES.get(one, {})]
    fitting = named or fitting
    if fitting[1:]:
        draft.notes.append(
            f"The file does not say which trainer it is for, so {fitting[0]} is assumed. For "
            f"{' or '.join(fitting[1:])}, convert it again with --trainer."
        )
    return fitting[0]


def _model(draft: Draft) -> None:
    for key in ("dtype", "torch_dtype"):
        if draft.take_if(key, "auto", "float32", "bfloat16", "float16"):
            draft.put("model.dtype", draft.peek(key))
    for key in ("bf16", "fp16"):  # `model.dtype: auto` uses whichever the GPU does best
        draft.take(key)
    draft.take_if("model_revision", "main")
    if _flag(draft, "load_in_8bit"):
        draft.put("model.quantization", "int8")
    if _flag(draft, "load_in_4bit"):
        draft.put("model.quantization", "nf4")
        draft.take_if("bnb_4bit_quant_type", "nf4")
        draft.carry({"use_bnb_nested_quant": "model.double_quantization"})
    for key in ("gradient_checkpointing", "activation_checkpointing"):
        draft.put("learner.activations", "recompute" if _flag(draft, key) else None)


def _lora(draft: Draft, trainer: str) -> None:
    if not _flag(draft, "use_peft"):
        draft.notes.append("`lora: null` trains the blocks, but not the embeddings or the head.")
        return
    draft.ours["lora"] = {"rank": draft.take("lora_r", 16), "alpha": draft.take("lora_alpha", 32)}
    draft.put("lora.scaling", "rsqrt" if _flag(draft, "use_rslora") else None)
    draft.take("lora_task_type")
    targets = draft.take("lora_target_modules", [])
    targets = targets.split() if isinstance(targets, str) else targets
    draft.put("lora.targets", "all" if targets == ["all-linear"] else targets or "attention")
    if not targets:
        draft.notes.append(
            "lora.targets is all of attention; PEFT's default is often just q and v."
        )
    if _flag(draft, "disable_dropout", trainer in ("dpo", "kto", "reward")):
        draft.take("lora_dropout")
    elif trainer not in _ONLINE:
        draft.put("lora.dropout", draft.take("lora_dropout", 0.05))
    elif not draft.take_if("lora_dropout", 0, None):
        draft.leave("lora_dropout", "the learner would disagree with the sampler")


def _data(draft: Draft) -> None:
    source = {"path": draft.take("dataset_name"), "subset": draft.take("dataset_config")}
    if not source["path"]:
        draft.notes.append("To fix: add data.train.")
        return
    source = {key: value for key, value in source.items() if value}
    split, held_out = draft.take("dataset_train_split"), draft.take("dataset_test_split", "test")
    draft.put("data.train", source | {"split": split} if split else source)
    if draft.take("eval_strategy", "no") not in ("no", False):
        draft.put("data.eval", source | {"split": held_out})


def _online(draft: Draft, trainer: str, micro_batch: int, update: int) -> int:
    """Returns the number of optimiser updates in one of our steps."""
    generated = micro_batch * int(draft.take("steps_per_generation", update // micro_batch))
    batch = max(int(draft.take("generation_batch_size", generated)), update)
    epochs = int(draft.take("num_iterations", 1))
    group, beta = (8, 0.0) if trainer == "grpo" else (2, 0.05)
    draft.put("train.batch_size", batch)
    draft.put("algorithm.minibatch_size", update)
    draft.put("algorithm.epochs", epochs)
    draft.put("algorithm.kl_coef", draft.take("beta", beta))
    draft.put("rollout.samples_per_prompt", draft.take("num_generations", group))
    draft.put("rollout.max_new_tokens", draft.take("max_completion_length", 512))
    draft.carry(_SAMPLING)
    draft.carry({key: f"data.{key}" for key in draft.theirs if key.startswith("chat_template_kw")})
    if trainer == "grpo" and draft.take_if("scale_rewards", "none", False):
        draft.put("algorithm.scale_advantages", False)
    draft.take_if("scale_rewards", "group", True)
    return epochs * math.ceil(batch / update)


def _rewards(draft: Draft) -> None:
    model, names = draft.take("reward_model_name_or_path"), draft.take("reward_funcs", [])
    rewards = [{"type": "model", "name": model}] if model else []
    for name in names.split() if isinstance(names, str) else names:
        module, _, function = name.rpartition(".")
        rewards.append({"type": "function", "path": f"{module or 'trl.rewards'}:{function}"})
        if not module:
            draft.notes.append(f"The reward {name} is imported from TRL, which must be installed.")
    for reward, weight in zip(rewards, draft.take("reward_weights", []), strict=False):
        reward["weight"] = weight
    draft.put("rewards", rewards or None)
    if not rewards:
        draft.notes.append("To fix: add rewards.")


def _offline(draft: Draft, trainer: str) -> None:
    if length := draft.take("max_length"):
        draft.ours["data"].setdefault("max_prompt_tokens", length)
        draft.put("data.max_response_tokens", length)
        draft.notes.append("max_length now limits prompt and response each on its own.")
    draft.carry({"max_completion_length": "data.max_response_tokens"})
    if trainer in ("dpo", "kto"):
        names = ["beta", *["desirable_weight", "undesirable_weight"] * (trainer == "kto")]
        draft.carry({name: f"algorithm.{name}" for name in names})
        draft.take("precompute_ref_log_probs")  # they are always cached
    elif trainer == "reward":
        draft.put("algorithm.center_coef", draft.take("center_rewards_coefficient", 0.0))
    else:
        if (column := draft.take("dataset_text_field", "text")) != "text":
            draft.put("data.columns.text", column)
        draft.take_if("completion_only_loss", True, None)
        if not draft.take_if("assistant_only_loss", True):
            draft.notes.append("In a conversation, only the assistant's turns are in the loss.")


def _training(draft: Draft, trainer: str, updates: int) -> None:
    draft.put(
        "train.learning_rate", draft.take("learning_rate", _LEARNING_RATES.get(trainer, 1e-6))
    )
    schedule = draft.peek("lr_scheduler_type", "linear")
    draft.take_if("lr_scheduler_type", *_SCHEDULES)
    draft.put("train.schedule", _SCHEDULES.get(schedule, "cosine" if "cos" in schedule else None))
    total, epochs = int(draft.take("max_steps", -1)), draft.take("num_train_epochs", 3)
    if total > 0:
        draft.put("train.steps", math.ceil(total / updates))
    else:
        draft.put("train.epochs", epochs)
    for theirs, ours in (
        ("warmup_ratio", "train.warmup_steps"),
        ("warmup_steps", "train.warmup_steps"),
        ("eval_steps", "eval.every"),
        ("save_steps", "train.checkpoint_every"),
    ):
        count = float(draft.take(theirs, 0))
        if not count or (schedule == "constant" and "warmup" in theirs):  # TRL ignores it too
            continue
        if count < 1 and total <= 0:
            draft.leave(theirs, f"a share of the run needs max_steps; set {ours}")
        else:
            draft.put(ours, math.ceil((round(count * total, 6) if count < 1 else count) / updates))
    trackers = draft.peek("report_to", [])
    trackers = [trackers] if isinstance(trackers, str) else trackers
    known = [name for name in trackers if name in ("tensorboard", "wandb", "mlflow")]
    draft.put("tracking.to", known or None)
    if set(trackers) <= {*known, "none"}:
        draft.take("report_to")
    draft.take_if("optim", "adamw_torch", "adamw_torch_fused")


def _flag(draft: Draft, key: str, default: bool = False) -> bool:
    """TRL's YAML parser also takes `yes` and `no`, which ours leaves as text."""
    return TypeAdapter(bool).validate_python(draft.take(key, default))
