"""The policy's tokenizer, with its chat template and its end tokens."""

from pathlib import Path

import transformers as hf

from ray_rlhf.config.settings import ModelSettings
from ray_rlhf.errors import InputError
from ray_rlhf.models.adapter_files import adapter_folder
from ray_rlhf.models.loading import loading


def read_tokenizer(name: str, trust_remote_code: bool) -> hf.PreTrainedTokenizerBase:
    with loading("the tokenizer of", name):
        tokenizer = hf.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    # Given a folder with no tokenizer files, transformers builds a tokenizer of special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{name} has no tokenizer files")
    return tokenizer


def load_tokenizer(settings: ModelSettings) -> hf.PreTrainedTokenizerBase:
    """That of the starting adapter where it has one, since it was trained with that template."""
    source = settings.name
    if settings.adapter:
        folder = adapter_folder(settings.adapter)
        if (folder / "tokenizer_config.json").exists():
            source = str(folder)
    tokenizer = read_tokenizer(source, settings.trust_remote_code)
    if settings.chat_template:
        tokenizer.chat_template = _chat_template(settings.chat_template, settings.trust_remote_code)
    if settings.eos_token:
        if settings.eos_token not in tokenizer.get_vocab():
            raise InputError(f"model.eos_token: '{settings.eos_token}' is not a token of {source}")
        tokenizer.eos_token = settings.eos_token
    if tokenizer.eos_token is None:
        raise InputError(f"the tokenizer of {source} has no end token; set model.eos_token")
    return tokenizer


def end_tokens(tokenizer: hf.PreTrainedTokenizerBase, model: hf.PreTrainedModel) -> list[int]:
    """Chat models often name their end-of-turn token only in the generation config."""
    listed = model.generation_config.eos_token_id
    others = listed if isinstance(listed, list) else [listed]
    return sorted({tokenizer.eos_token_id, *others} - {None})


def _chat_template(source: str, trust_remote_code: bool) -> str:
    if Path(source).is_file():
        with loading("the chat template", source):
            template = Path(source).read_text(encoding="utf-8-sig")
    else:
        template = read_tokenizer(source, trust_remote_code).chat_template
    if not template:
        raise InputError(f"model.chat_template: {source} holds no chat template")
    return template
