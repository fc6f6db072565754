"""Making a run's system prompt and template arguments the defaults of its chat template."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers as hf

from ray_rlhf.config.data import DataSettings
from ray_rlhf.data.items import with_system_prompt
from ray_rlhf.text.chat import accepting_text
from ray_rlhf.text.tokenizer_files import edit_templates


def write_defaults(tokenizer: hf.PreTrainedTokenizerBase, data: DataSettings, folder: Path) -> None:
    """With them, a client that sends only a question gets the prompt that the run trained on."""
    if defaults := _defaults(data):
        edit_templates(folder, lambda template: defaults + accepting_text(tokenizer, template))


def _defaults(data: DataSettings) -> str:
    """Jinja that writes nothing, to go before a template."""
    rules = [
        (f"{name} is not defined or {name} is none", f"{name} = {_literal(value)}")
        for name, value in data.chat_template_kwargs.items()
        if name.isidentifier()  # no template can read another
    ]
    if system := with_system_prompt(data.system_prompt, []):
        lacks_one = 'not messages or messages[0]["role"] != "system"'
        rules.append((lacks_one, f"messages = {_literal(system)} + messages"))
    return "".join(
        f"{{%- if {condition} %}}\n    {{%- set {assignment} %}}\n{{%- endif %}}\n"
        for condition, assignment in rules
    )


def _literal(value: Any) -> str:
    """Jinja reads JSON, but for `null` and for a character that is escaped as two surrogates."""
    if isinstance(value, Mapping):
        pairs = (f"{_literal(key)}: {_literal(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False, default=str)
