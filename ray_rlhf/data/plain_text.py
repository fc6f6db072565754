"""Where text may be divided: a document into chunks, and a pair's texts after their prompt.

Rows are divided before any tokenizer is loaded, so markup is known here by its form alone.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace

from ray_rlhf.config.data import DataSettings
from ray_rlhf.core.errors import InputError
from ray_rlhf.data.items import Item, assistant_turn
from ray_rlhf.text.prefixes import common_length

_LONGEST_TAG = 48
_PREAMBLE_CHARS = 300  # room for Alpaca's or Vicuna's, which come before any markup
_SPECIAL = (
    r"<[|\uff5c][^<>\s]{1,40}>|<\w{1,40}\|>|<\w{1,20}_of_\w{1,20}>|<extra_id_\d>|</?s>|<[be]os>"
)
_SPECIAL_TOKEN = re.compile(_SPECIAL)
_ENDS_HEADER = r"<\|\w*(?:end|sep)\w*\|>"
_OPENING = re.compile(
    rf"\s*(<\w+>)?({_SPECIAL}|[<\[\u3008]\|?(system|user|inst\b|gmask|bos|eos))", re.IGNORECASE
)


def _turn_marker(roles: str, after_special: str, headings: str, bracket: str) -> re.Pattern[str]:
    forms = (
        rf"(?:{_SPECIAL}) ?(?:{roles}|{after_special})(?:{_ENDS_HEADER}|(?=[\n<]| to=))",
        rf"<\|(?:\w+_)?(?:{after_special})\|>",
        rf"[<\[][|\uff5c]?(?:\w+_)?(?:{roles})(?:_\w+)?[|\uff5c]?[>\]]",
        rf"### ?(?:{roles}|{headings})(?::|(?=\n))",
        rf"(?<!\w)(?-i:(?:{roles.upper()}|{roles.title()}):)",
        re.escape(bracket),
    )
    return re.compile(rf"(?:{'|'.join(forms)})\n*", re.IGNORECASE)


_USER = _turn_marker("user|human", "user", "instruction", "[INST]")
_ASSISTANT = _turn_marker("assistant|chatbot|bot", "model|ai", "response", "[/INST]")
# Thai, Lao, Tibetan, Burmese, Khmer, and Chinese and Japanese with their punctuation.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff\uff01-\uff9f"
    "\U00020000-\U0003ffff]"
)


def is_conversation(text: str) -> bool:
    """Whether the text opens with some template's markup, and has a user's turn and an answer."""
    asked = _USER.search(text, 0, len(text) if _OPENING.match(text) else _PREAMBLE_CHARS)
    return bool(asked and _ASSISTANT.search(text, asked.end()))


def before_last_answer(conversation: str) -> str:
    *_, header = _ASSISTANT.finditer(conversation)
    return conversation[: header.end()]


def implicit_prompt(chosen: str, rejected: str) -> str:
    """The texts' common start: up to an answer if they are templated, or else in whole words."""
    shared = chosen[: common_length(chosen, rejected)]
    if is_conversation(shared) and shared.lstrip().startswith(("<", "[", "\u3008")):
        return before_last_answer(shared)
    for end in range(len(shared), 0, -1):
        if shared[end : end + 1].isspace() and not shared[end - 1].isspace():
            return shared[:end]
        following = chosen[end : end + 1], rejected[end : end + 1]
        if _UNSPACED.match(shared[end - 1]) and all(map(_starts_letter, following)):
            return shared[:end]
    return ""


def _starts_letter(character: str) -> bool:
    """False at the end of a text, and for an accent or a vowel sign of the letter before."""
    return bool(character) and not unicodedata.category(character).startswith("M")


def chunks(document: Item, settings: DataSettings) -> Iterator[Item]:
    """A conversation stays whole, and no cut falls inside a special token."""
    text = document.replies[0][0]["content"]
    size, overlap = settings.chunk_chars, settings.chunk_overlap
    if len(text) > size and is_conversation(text):
        yield document
        return
    ending = _SPECIAL_TOKEN.finditer(
        stripped := text.rstrip(), max(len(stripped) - _LONGEST_TAG, 0)
    )
    last_token = next((tag.start() for tag in ending if tag.end() == len(stripped)), len(text))
    for number, start in enumerate(range(0, max(len(text) - overlap, 1), size - overlap), 1):
        ends = start + size >= last_token
        first = _outside_token(text, start)
        last = len(text) if ends else _outside_token(text, start + size)
        yield replace(
            document,
            origin=f"{document.origin}, chunk {number}",
            replies=[assistant_turn(text[first:last])],
            starts=number == 1,
            ends=ends,
        )
        if ends:
            return


def without_overlap(chunk: Item, settings: DataSettings) -> Item:
    """A held-out chunk, less the text that it shares with its neighbours, which are trained on."""
    text, overlap = chunk.replies[0][0]["content"], settings.chunk_overlap
    if not overlap or (chunk.starts and chunk.ends):
        return chunk
    if 2 * overlap >= settings.chunk_chars:
        raise InputError(
            "data.eval_fraction: a held-out chunk's neighbours hold all of its text; make "
            "data.chunk_overlap less than half of data.chunk_chars"
        )
    own = text[0 if chunk.starts else overlap : None if chunk.ends else -overlap]
    return replace(chunk, replies=[assistant_turn(own)])


def _outside_token(text: str, at: int) -> int:
    """The position, or the end of the special token that it falls in."""
    near = _SPECIAL_TOKEN.finditer(text, max(at - _LONGEST_TAG, 0), at + _LONGEST_TAG)
    return next((token.end() for token in near if token.start() < at < token.end()), at)
