"""Chat templates: rendering one, making one from headers, and finding how it marks a turn."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import jinja2
import transformers as hf

from ray_rlhf.config.model import Headers
from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.internals.transformers import render_with_generation_spans
from ray_rlhf.core.records import Messages, Span
from ray_rlhf.text.prefixes import common_length

S = TypeVar("S", str, list[str])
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
_TEXT_AS_PARTS = """{%- set as_parts = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- if message.content is string -%}
        {%- set message = dict(message, content=[{"type": "text", "text": message.content}]) -%}
    {%- endif -%}
    {%- set as_parts.messages = as_parts.messages + [message] -%}
{%- endfor -%}
{%- set messages = as_parts.messages %}
"""


@dataclass(frozen=True)
class Markup:
    """How a template opens and ends an assistant's turn."""

    specials: re.Pattern[str]  # matches the tokenizer's added tokens, and text that looks like one
    header: str  # the generation prompt
    closing: str  # all that follows a last answer
    ending: str  # the start of `closing`, through the token that ends the turn; it may be empty
    ending_before_user: str  # the same when a user's turn follows
    end_token: int | None  # the last token of `ending`

    def without_ending(self, text: str) -> str:
        """A conversation's rendering, up to the markup that ends its last turn."""
        if self.closing and text.endswith(self.closing):
            return text.removesuffix(self.closing)
        found = list(self.specials.finditer(text)) if self.ending else []
        ends = found and not text[found[-1].end() :].strip()  # as after a tool call
        return text[: found[-1].start()] if ends else text.rstrip()

    def ends_turn(self, text: str) -> bool:
        """Whether the text of a turn has its end token."""
        last = text.rstrip()
        if not self.ending:  # the next turn's first token ends it
            return bool(self.ending_before_user) and last.endswith(self.ending_before_user)
        return any(found.end() == len(last) for found in self.specials.finditer(last))

    def through_special(self, text: str, at: int) -> int:
        """The end of the special token at this position, or the position if there is none."""
        found = self.specials.search(text, at)
        return found.end() if found and not text[at : found.start()].strip() else at

    def without_specials(self, text: str) -> str:
        return self.specials.sub("", text)


def render(tokenizer: hf.PreTrainedTokenizerBase, messages: Messages, **options: Any) -> str:
    return render_with_tags(tokenizer, messages, False, **options)[0]


def render_with_tags(
    tokenizer: hf.PreTrainedTokenizerBase, messages: Messages, tags: bool, **options: Any
) -> tuple[str, list[Span]]:
    """The text and, with `tags`, the characters within each `{% generation %}` block."""
    try:
        if tags:
            return render_with_generation_spans(tokenizer, messages, **options)
        return tokenizer.apply_chat_template(messages, tokenize=False, **options), []
    except (jinja2.TemplateError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"the chat template fails: {first_line(error)}") from None


def markup(tokenizer: hf.PreTrainedTokenizerBase, **options: Any) -> Markup:
    """Found by rendering a short exchange, once for each tokenizer."""
    added = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
    names = sorted((token for token in added if token.strip()), key=len, reverse=True)
    specials = re.compile("|".join([*map(re.escape, names), _LOOKS_SPECIAL.pattern]))
    asked, prompt = (
        render(tokenizer, _EXCHANGE[:1], **options, add_generation_prompt=adds)
        for adds in (False, True)
    )
    closing, between = render(tokenizer, _EXCHANGE, **options).partition(MARK)[2], ""
    with suppress(InputError):  # a template for single turns
        continued = [*_EXCHANGE, {"role": "user", "content": MARK}]
        between = [*render(tokenizer, continued, **options).split(MARK), ""][1]
    header = prompt[len(common_prefix(asked, prompt)) :]
    last, middle = (list(specials.finditer(text)) for text in (closing, between))
    # The turn ends with the last special token that follows it whether or not a user does. If
    # the generation prompt adds nothing, it may follow every turn, so only the first token counts.
    shared = common_prefix(*([match[0] for match in found] for found in (last, middle)))
    count = len(shared) if shared and header else 1
    ending, before_user = (
        text[: found[count - 1].end()] if found else ""
        for text, found in ((closing, last), (between, middle))
    )
    end_token = added.get(last[count - 1][0]) if last else None
    return Markup(specials, header, closing, ending, before_user, end_token)


def accept_text_content(tokenizer: hf.PreTrainedTokenizerBase) -> None:
    """Let a template that reads only lists of content parts, as a processor's may, read strings."""
    if isinstance(own := tokenizer.chat_template, dict):
        tokenizer.chat_template = {name: accepting_text(tokenizer, own[name]) for name in own}
    elif own:
        tokenizer.chat_template = accepting_text(tokenizer, own)


def accepting_text(tokenizer: hf.PreTrainedTokenizerBase, template: str) -> str:
    def shows_content(source: str) -> bool:
        with suppress(InputError):
            return MARK in render(tokenizer, _EXCHANGE, chat_template=source)
        return False

    needs_parts = not shows_content(template) and shows_content(_TEXT_AS_PARTS + template)
    return _TEXT_AS_PARTS + template if needs_parts else template


def common_prefix(first: S, second: S) -> S:
    return first[: common_length(first, second)]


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
