"""Markup that a row's text has already: a BOS token, an end token, or the whole chat template.

The encoder writes each of these itself, so it first takes the user's off, or leaves its own out.
"""

import re
from contextlib import suppress
from dataclasses import dataclass

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.records import Messages, Span
from ray_rlhf.data.items import as_messages
from ray_rlhf.text.chat import MARK
from ray_rlhf.text.template import ChatTemplate

_OPENING_CHARS = 24  # enough to know a template by, and short of any date in its system prompt
# A chat model's EOS ends a turn, and its base model's token for the end of a document remains.
_ENDS_DOCUMENT = re.compile(r"<\W?end.?of.?text\W?>|</s>|<eos>")


@dataclass(frozen=True)
class _Markers:
    """What a chat template writes around a user's turn. Without a template, all are empty."""

    start: str = ""  # the BOS token, if the template writes one
    openings: tuple[str, ...] = ()  # how its text may begin, after any BOS token
    before_user: str = ""
    after_user: str = ""  # all that follows a last question
    before_answer: str = ""  # all between a question and its answer
    ends_user: str = ""  # the first piece of that
    header: str = ""  # the generation prompt
    special: bool = False  # turns start with special tokens, so no prose looks like them
    bare_system: bool = False  # a system prompt has no markup before it
    endings: tuple[str, ...] = ()  # of an answer, each with its end token

    @property
    def speaker(self) -> str:
        """The header, less any tags for reasoning."""
        return self.header.partition("<think>")[0].partition("</think>")[0]


class WrittenMarkup:
    def __init__(self, template: ChatTemplate) -> None:
        tokenizer, self.markers = template.tokenizer, _Markers()
        self.bos: str = tokenizer.bos_token or ""
        if tokenizer.chat_template:
            with suppress(InputError):  # a template that needs a row's own arguments
                self.markers = _find_markers(template)
        added = (token.content for token in tokenizer.added_tokens_decoder.values())
        others = filter(_ENDS_DOCUMENT.fullmatch, added)
        self.endings = tuple(filter(None, (*self.markers.endings, tokenizer.eos_token, *others)))

    def templated(self, text: str) -> str | None:
        """The text with one BOS token at most, if it has been through this chat template."""
        markers, body = self.markers, self.without_start(text.lstrip())
        has_start = len(body) < len(text.lstrip())
        unmistakable = (markers.special or has_start) and markers.before_user in body
        opens = body.lstrip().startswith(markers.openings) or (markers.bare_system and unmistakable)
        closes = markers.ends_user in body or (unmistakable and not markers.after_user)
        if not (markers.openings and opens and closes):
            return None
        own_start = self.bos if has_start and not body.startswith(self.bos) else ""
        return (markers.start or own_start) + body

    def prompt(self, content: str | Messages) -> str | None:
        """A templated prompt, with the generation prompt if it lacks that. None for any other."""
        turns = [turn for turn in as_messages(content) if turn["role"] != "system"]
        if len(turns) != 1 or (text := self.templated(turns[0]["content"])) is None:
            return None
        markers, stripped = self.markers, text.rstrip()
        if markers.ends_user not in text:
            return text + markers.before_answer
        for whole, last in (
            (markers.before_answer, markers.before_answer),
            (markers.header, markers.header),
            (markers.before_answer, markers.after_user),
        ):
            if last.strip() and stripped.endswith(last.rstrip()):
                completed = stripped.removesuffix(last.rstrip()) + whole
                return text if text.startswith(completed) else completed
        return text

    def question(self, text: str) -> Span:
        """Where a templated prompt has its last user's own words."""
        markers = self.markers
        at = text.rfind(markers.before_user)
        start = at + len(markers.before_user) if at >= 0 else len(text)
        return start, max(text.find(markers.ends_user, start), start)

    def answer(self, text: str, prompt: str | Messages) -> str:
        """A response's own words, without the markup before and after them."""
        markers, shown = self.markers, self.prompt(prompt)
        if prompt:  # with no prompt, the response's BOS token is the sequence's
            text = self.without_start(text)
        if shown is not None:
            given = self.without_start(as_messages(prompt)[-1]["content"].lstrip())
            added = self.without_start(shown).removeprefix(given)
            text = text.removeprefix(given).removeprefix(added)
        speaker = markers.speaker.strip()
        if speaker and (shown is not None or markers.special):
            before, found, after = text.partition(speaker)
            if found and (not before.strip() or before.startswith(markers.openings)):
                text = after.removeprefix(markers.speaker.partition(speaker)[2])
        if shown and shown.rstrip().endswith("<think>") and text.lstrip().startswith("<think>"):
            text = text.lstrip().removeprefix("<think>").lstrip("\n")
        return self.without_end(text)

    def without_start(self, text: str) -> str:
        """SmolLM2's BOS token also opens each turn, and there it stays."""
        turn_starts = (*self.markers.openings, self.markers.speaker.strip())
        own = tuple(start for start in turn_starts if start.startswith(self.bos))
        while self.bos and text.startswith(self.bos) and not text.startswith(own):
            text = text.removeprefix(self.bos)
        return text

    def without_end(self, text: str) -> str:
        while (stripped := text.rstrip()).endswith(self.endings):
            text = stripped.removesuffix(next(filter(stripped.endswith, self.endings)))
        return text

    def through_end(self, text: str) -> str | None:
        """The text up to the token that ends it, with no repeat of that. None if it has none."""
        if not (text := text.rstrip()).endswith(self.endings):
            return None
        ending = min(filter(text.endswith, self.endings), key=len)
        while (shorter := text.removesuffix(ending).rstrip()).endswith(ending):
            text = shorter
        return text


def _find_markers(template: ChatTemplate) -> _Markers:
    markup, bos = template.markup, template.tokenizer.bos_token or ""
    bos = "" if bos in markup.header else bos

    def pieces(*turns: tuple[str, str], generation_prompt: bool = False) -> list[str]:
        messages = [{"role": role, "content": text} for role, text in turns]
        return template.render(messages, add_generation_prompt=generation_prompt).split(MARK)

    def bare(text: str) -> str:
        return text.lstrip().removeprefix(bos).lstrip()

    asked, bridge = pieces(("user", MARK)), pieces(("user", MARK), generation_prompt=True)[-1]
    heads, before_user = [asked[0]], bare(asked[0])
    with suppress(InputError):  # a template with no system prompt
        heads.append(pieces(("system", MARK), ("user", MARK))[0])
    with suppress(InputError):  # a template for single turns
        between = pieces(("user", "?"), ("assistant", MARK), ("user", MARK))[1:2]
        later = bare("".join(between).removeprefix(markup.ending and markup.ending_before_user))
        before_user = later if later and asked[0].endswith(later) else before_user
    lines = (bare(head).partition("\n")[0].strip() for head in (*heads, before_user))
    openings = tuple(line[:_OPENING_CHARS] for line in lines if len(line) > 1)
    ends_user = bridge.strip().partition("\n")[0]
    if special := markup.specials.match(ends_user):
        ends_user = special[0]
    endings = (markup.closing.rstrip(), markup.ending, markup.ending_before_user)
    return _Markers(
        start=bos if asked[0].lstrip().startswith(bos) else "",
        openings=openings if ends_user and len(asked) > 1 else (),
        before_user=before_user,
        after_user=asked[-1],
        before_answer=bridge,
        ends_user=ends_user,
        header=markup.header,
        special=bool(markup.specials.match(before_user)),
        bare_system=not bare(heads[-1]),
        endings=(*endings, *(ending.strip() for ending in endings)) if markup.ending else (),
    )
