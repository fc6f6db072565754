"""A reply's reasoning and content while it is written, as the parser will read them at its end."""

import re
from collections.abc import Iterable
from enum import Enum, auto

from ray_rlhf.text.replies.parser import (
    CLOSING_TAGS,
    MESSAGE,
    MESSAGE_ENDS,
    OPENING_TAGS,
    recipient_of,
)
from ray_rlhf.text.replies.tool_calls import CALL_OPENERS
from ray_rlhf.text.streaming import partial_start

_SPECIAL_START = "<|"  # the parser takes such tokens out of an answer


class _Phase(Enum):
    PLAIN = auto()  # content, with no reasoning before it
    REASONING = auto()
    ANSWER = auto()  # content after reasoning
    HEADER = auto()  # of a message in harmony
    BODY = auto()
    HELD = auto()  # only the whole reply says what the rest is


class _Markers:
    def __init__(self, *groups: Iterable[str]) -> None:
        self.texts = {text for group in groups for text in group}
        longest_first = sorted(self.texts, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)))


class ReplyStream:
    """Pieces of the text with its special tokens go in, and pieces of the two parts come out.

    From the start of a tool call, or a tag within the content, all the rest is held back. Such a
    tag may show that content which was given out is reasoning after all; see `continuing`.
    """

    def __init__(self, starts_in_reasoning: bool, has_tools: bool, has_channels: bool) -> None:
        self.has_tools, calls = has_tools, CALL_OPENERS if has_tools else ()
        self.markers = {
            _Phase.PLAIN: _Markers(OPENING_TAGS, CLOSING_TAGS, calls, [_SPECIAL_START]),
            _Phase.REASONING: _Markers(OPENING_TAGS, CLOSING_TAGS),
            _Phase.ANSWER: _Markers(CLOSING_TAGS, calls, [_SPECIAL_START]),
            _Phase.HEADER: _Markers(OPENING_TAGS, CLOSING_TAGS, CALL_OPENERS, [MESSAGE]),
            _Phase.BODY: _Markers(MESSAGE_ENDS),
        }
        self.phase = _Phase.HEADER if has_channels else _Phase.PLAIN
        if starts_in_reasoning:
            self.phase = _Phase.REASONING
        self.unread = ""  # it may be the start of a marker
        self.pending: list[str] = []  # spaces that may end a part, or a header so far
        self.begun: set[str] = set()  # the recipients that have had text
        self.recipient = "self" if starts_in_reasoning else "user"
        self.has_special = False  # plain content lacks such tokens, unless a call follows them
        self.ready = {"self": "", "user": ""}

    def add(self, piece: str, special: bool = False) -> tuple[str, str]:
        """More reasoning, and more content. `special` says that a special token has just come."""
        self.has_special |= special
        self.unread += piece
        while self.phase is not _Phase.HELD:
            markers, text = self.markers[self.phase], self.unread
            unsure = partial_start(text, markers.texts)
            found = markers.pattern.search(text)
            if not found or found.start() >= unsure:
                self.unread = text[unsure:]
                self._text(text[:unsure])
                break
            self.unread = text[found.end() :]
            self._text(text[: found.start()])
            self._marker(found[0])
        else:
            self.unread = ""
        ready, self.ready = self.ready, {"self": "", "user": ""}
        return ready["self"], ready["user"]

    def _text(self, text: str) -> None:
        phase, words = self.phase, text.rstrip()
        if phase is _Phase.BODY:
            self.ready[self.recipient] += text
            return
        if phase is _Phase.HEADER or not words:
            self.pending.append(text)
            return
        first = self.recipient not in self.begun
        # Llama's call has no tags, and is the whole answer.
        may_be_call = self.has_tools and first and words.lstrip().startswith("{")
        may_be_call &= phase is not _Phase.REASONING
        if may_be_call or (phase is _Phase.PLAIN and self.has_special):
            self.phase = _Phase.HELD
        else:
            piece = "".join(self.pending) + words
            stripped = first and phase is not _Phase.PLAIN
            self.ready[self.recipient] += piece.lstrip() if stripped else piece
            self.pending = [text[len(words) :]]
            self.begun.add(self.recipient)

    def _marker(self, marker: str) -> None:
        phase = self.phase
        at_start = phase is _Phase.PLAIN and not self.begun
        if marker in OPENING_TAGS and (at_start or phase is _Phase.REASONING):
            self.phase, self.recipient = _Phase.REASONING, "self"
        elif marker in CLOSING_TAGS and (at_start or phase is _Phase.REASONING):
            self.phase, self.recipient = _Phase.ANSWER, "user"
        elif phase is _Phase.BODY:
            self.phase = _Phase.HEADER
        elif marker == MESSAGE and phase is _Phase.HEADER:
            self._open_message()
        else:
            self.phase = _Phase.HELD

    def _open_message(self) -> None:
        header, self.pending = "".join(self.pending), []
        self.recipient = recipient_of(header)
        if self.recipient not in self.ready or "{" in header:  # a call, or no header at all
            self.phase = _Phase.HELD
            return
        if self.recipient in self.begun:
            self.ready[self.recipient] += "\n"
        self.phase = _Phase.BODY
        self.begun.add(self.recipient)


def continuing(sent: str, whole: str) -> str:
    """A part of the parsed reply, made to begin with what was streamed of it.

    They differ in two cases. Spaces at the start of the content are dropped if a call follows. And
    content turns into reasoning if a tag of reasoning follows; it is then in both parts.
    """
    for start in (sent, sent.lstrip()):
        if whole.startswith(start):
            return sent + whole[len(start) :]
    return f"{sent}\n\n{whole}" if whole else sent
