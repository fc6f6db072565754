"""A run's tokenizer, with its chat template and its end tokens."""

import json
from contextlib import suppress
from pathlib import Path

import transformers as hf
from transformers.utils import cached_file

from ray_rlhf.config.model import Headers, ModelSettings
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.internals.transformers import has_file
from ray_rlhf.core.storage import local_path
from ray_rlhf.store.pretrained import adapter_folder, loading
from ray_rlhf.text import chat

_PROCESSOR_TEMPLATE = "chat_template.json"  # which transformers reads only for a processor


def read_tokenizer(
    name: str, trust_remote_code: bool, revision: str | None = None
) -> hf.PreTrainedTokenizerBase:
    source = local_path(name)
    with loading("the tokenizer of", name):
        tokenizer = hf.AutoTokenizer.from_pretrained(
            source, trust_remote_code=trust_remote_code, revision=revision or "main"
        )
        if not tokenizer.chat_template and has_file(source, _PROCESSOR_TEMPLATE, "", revision):
            file = cached_file(source, _PROCESSOR_TEMPLATE, revision=revision)
            tokenizer.chat_template = _read_template(Path(file))
    # Given a folder with no tokenizer files, transformers builds a tokenizer of special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{name} has no tokenizer files")
    chat.accept_text_content(tokenizer)
    return tokenizer


def load_tokenizer(settings: ModelSettings) -> hf.PreTrainedTokenizerBase:
    return extended_tokenizer(settings)[0]


def extended_tokenizer(settings: ModelSettings) -> tuple[hf.PreTrainedTokenizerBase, range]:
    """The tokenizer, and the ids of the tokens that had to be added to it.

    It is the starting adapter's where that has one, since it was trained with that template.
    """
    source, revision = settings.name, settings.revision
    if adapter := settings.adapter:
        folder = adapter_folder(adapter, settings.adapter_revision)
        adapter = str(folder) if Path(local_path(adapter)).exists() else adapter
        with loading("the tokenizer of", adapter):
            if has_file(adapter, "tokenizer_config.json", "", settings.adapter_revision):
                source, revision = adapter, settings.adapter_revision
    tokenizer = read_tokenizer(source, settings.trust_remote_code, revision)
    size = len(tokenizer)
    if tokenizer.eos_token is None:
        end = settings.eos_token or tokenizer.sep_token or "<|endoftext|>"
        tokenizer.add_special_tokens({"eos_token": end})
    if settings.chat_template:
        _set_chat_template(tokenizer, settings.chat_template, settings)
    elif isinstance(settings.headers, Headers) and not tokenizer.chat_template:
        tokenizer.chat_template = chat.header_template(tokenizer, settings.headers)
    if settings.eos_token:
        if settings.eos_token not in tokenizer.get_vocab():
            raise InputError(f"model.eos_token: '{settings.eos_token}' is not a token of {source}")
        tokenizer.eos_token = settings.eos_token
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer, range(size, len(tokenizer))


def special_ids(tokenizer: hf.PreTrainedTokenizerBase, settings: ModelSettings) -> list[int]:
    """The ids of `model.special_tokens`. There are none until a plan has resolved `auto`."""
    tokens = settings.special_tokens if isinstance(settings.special_tokens, list) else []
    ids = tokenizer.convert_tokens_to_ids(tokens)
    for token, number in zip(tokens, ids, strict=True):
        if number in (None, tokenizer.unk_token_id) and token != tokenizer.unk_token:
            raise InputError(f"model.special_tokens: '{token}' is not a token of {settings.name}")
    return sorted(set(ids))


def end_tokens(tokenizer: hf.PreTrainedTokenizerBase, model: hf.PreTrainedModel) -> list[int]:
    """A model may name its end-of-turn token only in its generation config, or its template."""
    listed = model.generation_config.eos_token_id
    others = [*listed] if isinstance(listed, list) else [listed]
    if tokenizer.chat_template:
        with suppress(InputError):  # a template that needs arguments
            others.append(chat.markup(tokenizer).end_token)
    return sorted({tokenizer.eos_token_id, *others} - {None})


def _set_chat_template(
    tokenizer: hf.PreTrainedTokenizerBase, source: str, settings: ModelSettings
) -> None:
    """Also adds the template's special tokens. The one that ends a response becomes the EOS."""
    theirs: list[str] = []
    if Path(source).is_file():
        tokenizer.chat_template = _read_template(Path(source))
        chat.accept_text_content(tokenizer)
    else:
        owner = read_tokenizer(source, settings.trust_remote_code, settings.chat_template_revision)
        tokenizer.chat_template, theirs = owner.chat_template, list(owner.get_added_vocab())
    if not tokenizer.chat_template:
        raise InputError(f"model.chat_template: {source} holds no chat template")
    tokenizer.add_tokens(chat.missing_tokens(tokenizer, theirs), special_tokens=True)
    if (end := chat.markup(tokenizer).end_token) is not None:
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end)


def _read_template(file: Path) -> str | dict[str, str] | None:
    """A Jinja file, or the `chat_template` of a JSON file such as tokenizer_config.json."""
    with loading("the chat template", str(file)):
        if file.suffix.lower() != ".json":
            return file.read_text(encoding="utf-8-sig")
        stored = json.loads(file.read_bytes())
    match stored:
        case {"chat_template": str(template)}:
            return template
        case {"chat_template": [{"name": str(), "template": str()}, *_] as named}:
            return {entry["name"]: entry["template"] for entry in named}
    return None
