"""Saving a run's tokenizer as its base's own files, edited only where the run changed them.

`save_pretrained` writes a layout that only the installed transformers is sure to read.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers as hf

from ray_rlhf.config.model import ModelSettings
from ray_rlhf.core.errors import InputError
from ray_rlhf.store.model_files import TOKENIZER_FILES, ModelFiles, editing
from ray_rlhf.text.tokenizer import read_tokenizer

_CONFIG, _CORE, _JINJA = "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"
_PROCESSORS = ("chat_template.json", "processor_config.json")  # each may have a template
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_PROBE = " It's 2048 km  to Zo\u00eb's,\n\tor \u4e09 days."


def save_tokenizer(
    tokenizer: hf.PreTrainedTokenizerBase, base: ModelSettings, folder: Path
) -> None:
    original = read_tokenizer(base.name, base.trust_remote_code, base.revision)
    files = [*TOKENIZER_FILES, *original.vocab_files_names.values()]
    ModelFiles(base.name, base.revision).copy(files, folder)
    if _added_tokens(tokenizer) != _added_tokens(original):
        _write_added_tokens(tokenizer, folder)
    changed = {
        role: getattr(tokenizer, role)
        for role in _ROLES
        if getattr(tokenizer, role) != getattr(original, role)
    }
    for file in (folder / _CONFIG, *folder.glob("special_tokens_map.json")):
        with editing(file) as content:
            content |= changed
    if template := tokenizer.chat_template:
        if template != original.chat_template:
            edit_templates(folder, lambda _: tokenizer.get_chat_template())
        _write_template(template, folder)

    with suppress(InputError):
        if _behaviour(read_tokenizer(str(folder), base.trust_remote_code)) == _behaviour(tokenizer):
            return
    # A starting adapter brought another tokenizer, or only the model's config names its class.
    for name in files:
        (folder / name).unlink(missing_ok=True)
    tokenizer.save_pretrained(folder, save_jinja_files=False)


def edit_templates(folder: Path, edit: Callable[[str], str]) -> None:
    """Edit each chat template of the folder's tokenizer and processor, wherever it is stored."""
    for file in folder.glob(_JINJA):
        file.write_text(edit(file.read_text(encoding="utf-8")), encoding="utf-8")
    for name in (_CONFIG, *_PROCESSORS):
        with editing(folder / name) as content:
            stored = content.get("chat_template")
            if isinstance(stored, str):
                content["chat_template"] = edit(stored)
            for entry in stored if isinstance(stored, list) else ():
                entry["template"] = edit(entry["template"])


def _write_template(template: str | dict[str, str], folder: Path) -> None:
    """Where the base has its own. Every program reads the config, so that is the default place."""
    jinja = folder / _JINJA
    with editing(folder / _CONFIG) as config:
        if isinstance(template, dict):
            jinja.unlink(missing_ok=True)  # it would hide the others
            config["chat_template"] = [
                {"name": name, "template": text} for name, text in template.items()
            ]
            return
        if "chat_template" in config or not jinja.exists():
            config["chat_template"] = template
    if jinja.exists():
        jinja.write_text(template, encoding="utf-8")


def _added_tokens(tokenizer: hf.PreTrainedTokenizerBase) -> dict[int, str]:
    return {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}


def _write_added_tokens(tokenizer: hf.PreTrainedTokenizerBase, folder: Path) -> None:
    """Three files may list them, and programs differ in which one they read."""
    tokens = {
        number: {"content": token.content} | {flag: getattr(token, flag) for flag in _FLAGS}
        for number, token in sorted(tokenizer.added_tokens_decoder.items())
    }
    if has_core := (folder / _CORE).exists():
        with editing(folder / _CORE) as core:
            listed = {entry["id"]: entry for entry in core["added_tokens"]}
            core["added_tokens"] = [
                listed.get(number, {"id": number} | token) for number, token in tokens.items()
            ]
    with editing(folder / _CONFIG) as config:
        if "added_tokens_decoder" not in config and not has_core:
            config |= tokenizer.special_tokens_map  # whose own file is no longer read
        if "added_tokens_decoder" in config or not has_core:
            config["added_tokens_decoder"] = {
                str(number): token for number, token in tokens.items()
            }
    if not has_core or any(folder.glob("*.model")) or (folder / "added_tokens.json").exists():
        with editing(folder / "added_tokens.json") as ids:
            size = tokenizer.vocab_size
            ids |= {token["content"]: number for number, token in tokens.items() if number >= size}


def _behaviour(tokenizer: hf.PreTrainedTokenizerBase) -> tuple[Any, ...]:
    roles = [getattr(tokenizer, role) for role in _ROLES]
    return tokenizer.get_vocab(), roles, tokenizer.encode(_PROBE), tokenizer.chat_template
