"""LLaMA-Factory's configs. `stage` names the algorithm, and dataset_info.json the data."""

import json
from pathlib import Path

from ray_rlhf.config.documents import read_document
from ray_rlhf.config.syntax import Raw
from ray_rlhf.convert import arguments, sources
from ray_rlhf.convert.draft import Draft
from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.input_limits import CONFIG_SIZE, check_structure
from ray_rlhf.text.literals import parse_json

_STAGES = {
    "pt": "sft",
    "sft": "sft",
    "rm": "reward_model",
    "ppo": "ppo",
    "dpo": "dpo",
    "kto": "kto",
}
_LOSSES = ("sigmoid", "ipo", "orpo", "simpo")
_OWN_KEYS = ("stage", "finetuning_type", "cutoff_len", "template", "lora_rank", "pref_loss")
# TRL's name for each of LLaMA-Factory's.
_NAMES = {
    "lora_r": "lora_rank",
    "lora_target_modules": "lora_target",
    "lora_modules_to_save": "additional_target",
}
_LACKING = (
    "train_on_prompt mask_history tokenized_path add_tokens add_special_tokens "
    "new_special_tokens_config resize_vocab rope_scaling shift_attn mixture_of_depths "
    "train_from_scratch moe_aux_loss_coef adapter_folder pissa_init use_llama_pro use_galore "
    "use_apollo use_badam use_adam_mini use_muon pref_ftx pref_bco_weight dpo_label_smoothing "
    "ref_model ref_model_adapters tool_format"
)
# Our column for each of a data set's `columns`.
_COLUMNS = {name: name for name in ("history", "system", "tools", "chosen", "rejected", "messages")}
_COLUMNS |= {"prompt": "instruction", "query": "input", "response": "output", "kto_tag": "label"}
_COLUMNS |= {"images": "images"}
# The keys and roles of a conversation that we read, by the `tags` that name them.
_TAGS = {
    "role_tag": ("role", "from"),
    "content_tag": ("content", "value"),
    "user_tag": ("user", "human"),
    "assistant_tag": ("assistant", "gpt"),
    "system_tag": ("system",),
    "observation_tag": ("tool", "observation", "tool_response", "function", "ipython"),
    "function_tag": ("function_call", "tool_call"),
}


def recognises(draft: Draft) -> bool:
    return bool(draft.peek("model_name_or_path")) and any(map(draft.peek, _OWN_KEYS))


def fill(draft: Draft) -> None:
    draft.rename(_NAMES)
    stage = _stage(draft)
    arguments.start(draft, _STAGES[stage])
    _model(draft, stage)
    _data(draft, stage)
    _, update = arguments.batch_sizes(draft)
    draft.put("train.batch_size", update)
    if stage == "ppo":
        _ppo(draft, update)
    elif stage == "rm":
        draft.put("algorithm.center_coef", 0)
    elif stage in ("dpo", "kto"):
        _preferences(draft, stage)
    arguments.training(draft, updates=1)  # its PPO counts generation batches, as we do
    arguments.trackers(draft)
    draft.carry({"early_stopping_steps": "train.patience"})
    draft.lack(_LACKING, ld_alpha=1)
    draft.check()


def _stage(draft: Draft) -> str:
    if not (stage := draft.take("stage")):
        raise InputError(f"a LLaMA-Factory config needs a `stage`: {', '.join(_STAGES)}")
    if stage not in _STAGES:
        raise draft.refuse("stage", f"the stages are {', '.join(_STAGES)}")
    if not draft.flag("do_train", not (draft.peek("do_predict") or draft.peek("do_eval"))):
        raise InputError("it has no `do_train: true`, so it trains nothing; see `ray-rlhf eval`")
    for key in filter(draft.flag, ("use_dft_loss", "use_asft_loss", "use_eaft_loss")):
        raise draft.refuse(key, "we have no such loss")
    return stage


def _model(draft: Draft, stage: str) -> None:
    draft.take("pure_bf16")
    if bits := int(draft.take("quantization_bit", 0)):
        if bits not in (4, 8):
            raise draft.refuse("quantization_bit", "we quantise to 4 or 8 bits")
        draft.put("model.quantization", "nf4" if bits == 4 else "int8")
        if bits == 4:
            draft.put("model.double_quantization", draft.flag("double_quantization", True))
        draft.take_if("quantization_method", "bitsandbytes")
        draft.lack(quantization_method="bnb", quantization_type="nf4")

    kind = draft.take("finetuning_type", "lora")
    if kind == "lora":
        draft.assume(lora_r=8, lora_target_modules="all", lora_dropout=0)
        draft.assume(lora_alpha=2 * int(draft.peek("lora_r")))
        arguments.lora(draft, stage == "ppo", drops_out=stage not in ("dpo", "kto"))
    elif kind == "full":
        arguments.no_lora(draft)
    elif kind == "freeze":
        if (layers := int(draft.take("freeze_trainable_layers", 2))) < 0:
            raise draft.refuse("freeze_trainable_layers", "we train the top blocks, not the lowest")
        draft.put("model.num_layers_unfrozen", layers)
        draft.lack("freeze_extra_modules", freeze_trainable_modules="all")
    else:
        raise draft.refuse("finetuning_type", "our only adapter is LoRA")

    if adapters := _listed(draft, "adapter_name_or_path"):
        arguments.earlier_adapter(draft, adapters[-1], not draft.flag("create_new_adapter"))
        if adapters[1:]:
            draft.to_fix(f"model.adapter is one adapter; merge {', '.join(adapters[:-1])} first.")


def _preferences(draft: Draft, stage: str) -> None:
    draft.carry({"pref_beta": "algorithm.beta"})
    if stage == "kto":
        draft.carry({"kto_chosen_weight": "algorithm.desirable_weight"})
        draft.carry({"kto_rejected_weight": "algorithm.undesirable_weight"})
        return
    if (loss := draft.take("pref_loss", "sigmoid")) not in _LOSSES:
        raise draft.refuse("pref_loss", f"of its losses, we have {', '.join(_LOSSES)}")
    draft.put("algorithm.loss", loss)
    if loss == "simpo":
        draft.carry({"simpo_gamma": "algorithm.simpo_gamma"})


def _ppo(draft: Draft, update: int) -> None:
    draft.put("train.batch_size", update * int(draft.take("ppo_buffer_size", 1)))
    draft.ours["algorithm"] |= {
        "minibatch_size": update,
        "epochs": draft.take("ppo_epochs", 4),
        "kl_coef": 0.2,
        "kl_target": draft.take("ppo_target", 6),
        "scale_scores": draft.flag("ppo_score_norm"),
    }
    defaults = {"max_new_tokens": 1024, "temperature": 0.95, "top_p": 0.7, "top_k": 50}
    draft.ours["rollout"] = {key: draft.take(key, value) for key, value in defaults.items()}
    draft.lack("ppo_whiten_rewards", repetition_penalty=1, num_beams=1, do_sample=True)
    draft.take("reward_model_type")
    draft.to_fix(
        f"add rewards. We cannot load the reward model {draft.take('reward_model')}, which has "
        "LLaMA-Factory's value head; convert its `stage: rm` config, and name that run."
    )


def _data(draft: Draft, stage: str) -> None:
    names = {"train": _listed(draft, "dataset"), "eval": _listed(draft, "eval_dataset")}
    folder = draft.take("dataset_dir", "data")
    if folder == "ONLINE":
        described = {name: {"hf_hub_url": name} for listed in names.values() for name in listed}
    else:
        described = _dataset_info(draft, Path(folder, "dataset_info.json"))
    found: dict[str, list[Raw]] = {}
    for key, listed in names.items():
        unknown = [name for name in listed if name not in described]
        if unknown:
            draft.to_fix(f"add data.{key}: {folder}/dataset_info.json has no {', '.join(unknown)}.")
        else:
            found[key] = [_source(draft, name, described[name], folder, stage) for name in listed]
    if draft.take("mix_strategy", "concat") != "concat" and found.get("train", [])[1:]:
        shares = draft.names("interleave_probs") or ["1"] * len(found["train"])
        for source, share in zip(found["train"], shares, strict=True):
            source["weight"] = float(share)
        draft.notes.append("An epoch of the weighted sets counts all their rows together.")
    for key, listed_sources in found.items():
        sources.put_sources(draft, key, listed_sources)
    arguments.held_out_share(draft, "val_size")
    draft.take("eval_strategy")  # held-out data is always evaluated
    draft.lack("max_samples")

    _images(draft)

    template = draft.take("template")
    if stage == "pt":
        draft.put("data.format", "raw_text")
        draft.leave("cutoff_len", "text is split into chunks of data.chunk_chars characters")
        draft.assume(packing=True)
    else:
        arguments.length_limit(draft, "cutoff_len", "right")
        draft.carry({"default_system": "data.system_prompt"})
        draft.carry({"enable_thinking": "data.chat_template_kwargs.enable_thinking"})
        if template:
            draft.notes.append(
                f"The tokenizer's own chat template is used. If it is not LLaMA-Factory's "
                f"{template}, set model.chat_template."
            )
    if draft.flag("neat_packing"):
        draft.assume(packing=True)
    arguments.packing(draft)


def _images(draft: Draft) -> None:
    draft.lack("media_dir", freeze_vision_tower=True, freeze_multi_modal_projector=True)
    draft.lack("freeze_language_model")
    for key in ("image_max_pixels", "image_min_pixels"):
        draft.leave(key, "set the model's own option in model.processor")


def _listed(draft: Draft, key: str) -> list[str]:
    """Names with commas between them. A name may have spaces."""
    given = draft.take(key, [])
    return [name.strip() for name in (given.split(",") if isinstance(given, str) else given)]


def _dataset_info(draft: Draft, path: Path) -> Raw:
    try:
        CONFIG_SIZE.check(len(content := read_document(path)), path)
        described = parse_json(content.decode(json.detect_encoding(content)), path)
        check_structure(described, path)
        return dict(described)
    except (OSError, TypeError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else first_line(error)
        draft.to_fix(f"cannot read {path} ({reason}); convert where you ran LLaMA-Factory.")
        return {}


def _source(draft: Draft, name: str, entry: Raw, folder: str, stage: str) -> Raw:
    parts = {"subset": entry.get("subset"), "data_dir": entry.get("folder")}
    parts["split"] = entry.get("split", "train")
    if "hf_hub_url" in entry:
        source = sources.located(draft, entry["hf_hub_url"], parts)
    elif "file_name" in entry:
        source = {"path": str(Path(folder, entry["file_name"]))}
    else:
        source = {"path": f"./{name}"}
        draft.to_fix(f"{name} is neither a file nor on the Hugging Face hub; download it.")
    if entry.get("num_samples"):
        draft.to_fix(f"{name}: num_samples has no counterpart; give the data sets weights.")
    for tag, value in entry.get("tags", {}).items():
        if value not in _TAGS.get(tag, ()):
            draft.to_fix(f"{name}: {tag}: {value} has no counterpart; rename it in the rows.")

    theirs = entry.get("columns", {})
    if stage == "pt":
        return sources.with_columns(source, {"text": theirs.get("prompt", "instruction")})
    for column in theirs.keys() - _COLUMNS.keys():
        draft.to_fix(
            f"{name}: the column {theirs[column]} is not read; we take only text and images."
        )
    ours = _COLUMNS
    if theirs.get("prompt") in ("input", "context"):  # as Alpaca's, it would be read twice
        ours = ours | {"prompt": "question", "response": "response"}
    if theirs.get("messages") == "conversations":
        ours = ours | {"messages": "conversations"}
    return sources.with_columns(source, {ours[key]: theirs[key] for key in theirs if key in ours})
