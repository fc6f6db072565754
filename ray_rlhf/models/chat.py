"""Chat templates: rendering one, making one from headers, and finding how it ends a response."""

import json
import re
from dataclasses import dataclass
from typing import Any

import jinja2
import transformers as hf

from ray_rlhf.config.model import Headers
from ray_rlhf.errors import InputError, first_line
from ray_rlhf.records import Messages

MARK = "\ue000response\ue000"  # private-use characters, which no template or text has
_EXCHANGE = [{"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}]
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c][^<>\s]+[|\uff5c]>|<\w+_of_\w+>")
_UNDER_HEADERS = r"""{{- opening -}}
{%- for message in messages -%}
    {{- "" if loop.first else "\n\n" -}}
    {%- if message.role == "assistant" -%}
        {{- response + message.content + eos_token -}}
    {%- else -%}
        {{- (system if message.role == "system" else user) + message.content -}}
    {%- endif -%}
{%- endfor -%}
{{- "\n\n" + response if add_generation_prompt else "" -}}
"""


@dataclass(frozen=True)
class Closing:
    """What a template puts after a last response."""

    text: str
    through: str  # that text through its first special token; empty if it has none
    token: int | None


def render(tokenizer: hf.PreTrainedTokenizerBase, messages: Messages, **options: Any) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise InputError(f"the chat template fails: {first_line(error)}") from None


def closing(tokenizer: hf.PreTrainedTokenizerBase, **options: Any) -> Closing:
    text = render(tokenizer, _EXCHANGE, **options).partition(MARK)[2]
    added = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
    found = [token for token in added if token.strip() and token in text]
    if not found:
        return Closing(text, "", None)
    first = min(found, key=lambda token: (text.index(token), -len(token)))
    return Closing(text, text[: text.index(first) + len(first)], added[first])


def missing_tokens(tokenizer: hf.PreTrainedTokenizerBase, candidates: list[str]) -> list[str]:
    """The special tokens that the template writes and the vocabulary lacks.

    They are taken from `candidates`, which came with the template, or else recognised by their
    form.
    """
    rendered = render(tokenizer, _EXCHANGE, add_generation_prompt=True)
    wanted = [token for token in candidates if token.strip() and token in rendered]
    known = tokenizer.get_vocab()
    return sorted({*wanted, *([] if candidates else _LOOKS_SPECIAL.findall(rendered))} - {*known})


def header_template(tokenizer: hf.PreTrainedTokenizerBase, headers: Headers) -> str:
    """Turns under their headers, a blank line apart, with the end token after each response."""
    first = tokenizer.encode("a")[:1]
    own_start = first != tokenizer.encode("a", add_special_tokens=False)[:1]
    texts = dict(headers, opening=tokenizer.convert_ids_to_tokens(first[0]) if own_start else "")
    settings = (
        f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} -%}}\n"
        for name, text in texts.items()
    )
    return "".join(settings) + _UNDER_HEADERS
