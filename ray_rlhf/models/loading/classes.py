"""A pretrained model's config, and the transformers class that loads it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import transformers as hf
from huggingface_hub import constants
from safetensors import safe_open
from transformers.utils import cached_file

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.internals.transformers import has_file
from ray_rlhf.core.storage import local_path
from ray_rlhf.store.pretrained import loading

Kind = Literal["language model", "reward model", "classifier"]


def download_status(name: str) -> str:
    """How much of a hub model is in the cache, while any file of it is still arriving."""
    blobs = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "blobs")
    with suppress(OSError):  # a finished file is renamed
        if any(blobs.glob("*.incomplete")):
            size = sum(path.stat().st_size for path in blobs.iterdir())
            return f"{size / 1e6:,.0f} MB downloaded"
    return ""


def read_config(
    name: str, trust_remote_code: bool, revision: str | None = None
) -> hf.PretrainedConfig:
    with loading("the model", name):
        return hf.AutoConfig.from_pretrained(
            local_path(name), trust_remote_code=trust_remote_code, revision=revision or "main"
        )


def layer_configs(config: hf.PretrainedConfig) -> list[hf.PretrainedConfig]:
    """The decoder's config, or one for each block if their sizes may differ."""
    text = config.get_text_config()
    return list(text.per_layer_config) if getattr(text, "is_heterogeneous", False) else [text]


def context_length(config: hf.PretrainedConfig) -> int | None:
    text = config.get_text_config()
    length = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return length if length and length > 0 else None


def placeholder_ids(config: hf.PretrainedConfig) -> list[int]:
    """The tokens that stand for an image, a video or a sound. The policy never samples them."""
    found = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    return sorted({token for token in found if isinstance(token, int) and token >= 0})


def config_and_class(
    name: str, trust_remote_code: bool, kind: Kind, revision: str | None = None
) -> tuple[hf.PretrainedConfig, Any]:
    config = read_config(name, trust_remote_code, revision)
    if kind == "language model":
        seq2seq = config.is_encoder_decoder
        masked = type(config) in hf.MODEL_FOR_MASKED_LM_MAPPING
        causal = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
        if masked and not seq2seq and not causal:
            raise InputError(f"{name} is an encoder, which can serve only as a reward model")
        if not hasattr(config.get_text_config(), "hidden_size"):
            raise InputError(f"{name} cannot serve as a language model, as it has no hidden_size")
        return config, hf.AutoModelForSeq2SeqLM if seq2seq else _causal_class(config)
    if kind == "reward model":
        if config.is_encoder_decoder:
            raise InputError(f"a reward model needs a decoder or an encoder, and {name} has both")
        config.num_labels, config.problem_type = 1, "regression"
    elif config.id2label == {0: "LABEL_0", 1: "LABEL_1"} and _head_rows(name, revision) == 1:
        config.num_labels = 1  # OpenRLHF's reward models do not say so in their config
    return config, hf.AutoModelForSequenceClassification


def _causal_class(config: hf.PretrainedConfig) -> Any:
    """A multimodal checkpoint keeps its own class, so that an adapter has that class's names."""
    if type(config) not in hf.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return hf.AutoModelForCausalLM
    causal = hf.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    text_only = causal is not None and causal.__name__ in (config.architectures or ())
    return hf.AutoModelForCausalLM if text_only else hf.AutoModelForMultimodalLM


def _head_rows(name: str, revision: str | None) -> int | None:
    """The outputs of the checkpoint's `score` head, if it has one. A mirror may list no files."""
    source, file = local_path(name), "model.safetensors"
    with loading("the model", name):
        if has_file(source, f"{file}.index.json", "", revision):
            index = Path(cached_file(source, f"{file}.index.json", revision=revision))
            file = json.loads(index.read_bytes()).get("weight_map", {}).get("score.weight")
        if not (file and has_file(source, file, "", revision)):
            return None
        with safe_open(cached_file(source, file, revision=revision), "pt") as weights:
            has_head = "score.weight" in set(weights.keys())
            return weights.get_slice("score.weight").get_shape()[0] if has_head else None
