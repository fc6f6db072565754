"""llm_qlora's configs: SFT on NF4 with double quantisation."""

from ray_rlhf.convert import arguments
from ray_rlhf.convert.draft import Draft

_NAMES = {
    "base_model": "model.name",
    "data.system_header": "model.headers.system",
    "data.response_header": "model.headers.response",
    "lora.r": "lora.rank",
    "lora.lora_alpha": "lora.alpha",
    "lora.target_modules": "lora.targets",
    "lora.lora_dropout": "lora.dropout",
    "data.type": "data.format",
    "data.dataset": "data.train",
    "data.chunk_char_len": "data.chunk_chars",
    "data.chunk_char_overlap": "data.chunk_overlap",
    "data.chunk_prefix": "data.chunk_prefix",
    "trainer.warmup_steps": "train.warmup_steps",
    "trainer.num_train_epochs": "train.epochs",
    "trainer.learning_rate": "train.learning_rate",
}


def recognises(draft: Draft) -> bool:
    return bool(draft.peek("base_model") and draft.peek("data.type"))


def fill(draft: Draft) -> None:
    draft.ours |= {"model": {}, "data": {}, "algorithm": {"name": "sft"}}
    user = "instruction" if draft.peek("data.type") == "orca" else "user"
    draft.carry(_NAMES | {f"data.{user}_header": "model.headers.user"})
    draft.ours["model"] |= {"quantization": "nf4", "double_quantization": True}
    if "headers" in draft.ours["model"]:
        draft.notes.append("The headers serve only if the tokenizer has no chat template.")
    if draft.take_if("lora.target_modules", "all-linear"):
        draft.put("lora.targets", "all")
    draft.take("model_family")  # told from the model
    draft.take("lora.task_type")
    draft.take_if("lora.bias", "none")

    batch = int(draft.take("trainer.batch_size", 1))
    draft.put("train.batch_size", batch * int(draft.take("trainer.gradient_accumulation_steps", 1)))
    draft.put("train.schedule", "linear")  # transformers' default
    arguments.length_limit(draft, "model_context_window", "right")
    if name := draft.take("model_name"):
        draft.put("output_dir", f"{draft.take('trainer_output_dir', 'runs').rstrip('/')}/{name}")
    draft.leave("model_output_dir", "`ray-rlhf export` writes the merged model")

    files = draft.take("data.text_files")
    if files:
        draft.put("data.train", files[0] if isinstance(files, list) and not files[1:] else files)
    draft.check()
