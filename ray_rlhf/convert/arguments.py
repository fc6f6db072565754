"""The settings that TRL, axolotl and LLaMA-Factory share, since all build on transformers and PEFT.

They go by TRL's names here. The other converters give theirs to `Draft.rename`.
"""

import math
import re

from ray_rlhf.convert.draft import Draft

_SCHEDULES = {name: name for name in ("constant", "linear", "cosine")}
_SCHEDULES["constant_with_warmup"] = "constant"
_SAME = {
    "output_dir": "output_dir",
    "model_name_or_path": "model.name",
    "trust_remote_code": "model.trust_remote_code",
    "weight_decay": "train.weight_decay",
    "max_grad_norm": "train.max_grad_norm",
    **{name: f"train.{name}" for name in ("adam_beta1", "adam_beta2", "adam_epsilon")},
    "save_total_limit": "train.keep_checkpoints",
    "run_name": "tracking.name",
}
_TRACKERS = ("tensorboard", "wandb", "mlflow")


def start(draft: Draft, algorithm: str) -> None:
    """The sections in their usual order, with the settings that need only another name."""
    draft.ours |= {"model": {}, "lora": None, "data": {}, "algorithm": {"name": algorithm}}
    draft.put("seed", draft.take("seed", 42))
    draft.carry(_SAME)
    if not draft.take_if("model_revision", "main"):
        draft.carry({"model_revision": "model.revision"})
    for key in ("bf16", "fp16"):  # `model.dtype: auto` uses whichever the GPU does best
        draft.take(key)
    if draft.take("gradient_checkpointing"):
        draft.put("learner.activations", "recompute")
    draft.leave("deepspeed", "set learner.zero_stage and learner.offload")
    draft.leave("resume_from_checkpoint", "a run resumes from its own folder")
    draft.lack("neftune_noise_alpha label_smoothing_factor")


def batch_sizes(draft: Draft) -> tuple[int, int]:
    """The rows of one forward pass, and those of one optimiser update."""
    draft.notes.append("train.batch_size is for one process: multiply it by the GPUs that you had.")
    batch = int(draft.take("per_device_train_batch_size", 8))
    return batch, batch * int(draft.take("gradient_accumulation_steps", 1))


def quantization(draft: Draft) -> None:
    if draft.flag("load_in_8bit"):
        draft.put("model.quantization", "int8")
    if draft.flag("load_in_4bit"):
        draft.put("model.quantization", "nf4")
        draft.carry({"use_bnb_nested_quant": "model.double_quantization"})
        draft.lack(bnb_4bit_quant_type="nf4")


def lora(draft: Draft, online: bool, drops_out: bool) -> None:
    """`drops_out` says whether their trainer leaves dropout on."""
    draft.ours["lora"] = {"rank": draft.take("lora_r", 16), "alpha": draft.take("lora_alpha", 32)}
    draft.put("lora.scaling", "rsqrt" if draft.flag("use_rslora") else None)
    given = draft.peek("lora_target_modules")
    targets = draft.names("lora_target_modules")
    if targets in (["all-linear"], ["all"]):
        draft.put("lora.targets", "all")
    elif not targets:
        draft.put("lora.targets", "attention")
        draft.notes.append(
            "lora.targets is all of attention; PEFT's default is often just q and v."
        )
    else:
        draft.put("lora.targets", targets)
        if not all(re.fullmatch(r"[\w.-]+", str(name)) for name in targets):
            draft.to_fix(f"lora.targets takes names, and not the pattern {given}")
    if not drops_out:
        draft.take("lora_dropout")
    elif not online:
        draft.put("lora.dropout", draft.take("lora_dropout", 0.05))
    elif not draft.take_if("lora_dropout", 0, None):
        draft.leave("lora_dropout", "the learner would disagree with the sampler")
    draft.lack("use_dora lora_modules_to_save lora_target_parameters loraplus_lr_ratio")


def no_lora(draft: Draft) -> None:
    draft.notes.append("`lora: null` trains the blocks, but not the embeddings or the head.")


def earlier_adapter(draft: Draft, adapter: str, trains_on: bool) -> None:
    """`trains_on` says whether their trainer goes on training the adapter's own weights."""
    draft.put("model.adapter", adapter)
    if trains_on and draft.ours["lora"] and draft.ours["algorithm"]["name"] == "sft":
        draft.put("algorithm.continue_adapter", True)
    else:
        draft.notes.append("model.adapter stays frozen, and is part of any reference.")


def length_limit(draft: Draft, key: str, truncate: str) -> None:
    """Their limit is on a whole row. Ours are on its parts, so no row is cut that they kept."""
    if not (length := draft.take(key)):
        return
    draft.ours["data"].setdefault("max_prompt_tokens", length)
    if draft.ours["algorithm"]["name"] != "ppo":
        draft.ours["data"].setdefault("max_response_tokens", length)
        draft.notes.append(f"{draft.name(key)} now limits prompt and response each on its own.")
    draft.put("data.truncate", truncate)


def packing(draft: Draft) -> None:
    if draft.flag("packing"):
        draft.to_fix(
            f"with {draft.name('packing')}, a batch counted packed sequences, and train.batch_size "
            "counts rows; multiply it by the rows that one sequence held."
        )


def held_out_share(draft: Draft, key: str) -> None:
    if (size := float(draft.take(key, 0))) >= 1:
        draft.to_fix(f"{key} counts {size:g} rows; give their share as data.eval_fraction.")
    elif size and "eval" not in draft.ours["data"]:
        draft.put("data.eval_fraction", size)


def training(draft: Draft, updates: int) -> None:
    """They count optimiser updates, of which one of our steps makes `updates`."""
    draft.put("train.learning_rate", draft.take("learning_rate", 5e-5))
    schedule = draft.peek("lr_scheduler_type", "linear")
    draft.take_if("lr_scheduler_type", *_SCHEDULES)
    draft.lack("lr_scheduler_type lr_scheduler_kwargs")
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
        if not count or (schedule == "constant" and "warmup" in theirs):  # they ignore it too
            continue
        if count >= 1 or total > 0:
            draft.put(ours, math.ceil((round(count * total, 6) if count < 1 else count) / updates))
        elif "warmup" in theirs:
            draft.put(ours, count)
        else:
            draft.leave(theirs, f"a share of the run needs max_steps; set {ours}")
    if "adamw" in draft.peek("optim", "adamw"):  # fused, paged or in 8 bits, it is still AdamW
        draft.take("optim")
    draft.lack("optim optim_args")


def trackers(draft: Draft) -> None:
    given = draft.peek("report_to", [])
    given = [given] if isinstance(given, str) else given
    known = [name for name in given if name in _TRACKERS]
    draft.put("tracking.to", known or None)
    if set(given) <= {*known, "none"}:
        draft.take("report_to")
