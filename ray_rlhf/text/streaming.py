"""A response's text while its tokens come: only what no later token can change."""

from collections.abc import Sequence

from ray_rlhf.text.detokenizer import CONTEXT_TOKENS, Detokenizer

# The window of tokens that is decoded. The fewest hold a character, even if half have no text.
_FEWEST, _MOST = 8, 16


class TextStream:
    """Holds back an unfinished character, and text that may be the start of a stop string.

    The pieces add up to a prefix of `Detokenizer.response`: with `special`, of its second text.
    """

    def __init__(
        self, detokenizer: Detokenizer, context: list[int], stop: Sequence[str], special: bool
    ) -> None:
        self.detokenizer, self.special = detokenizer, special
        # As in the text without special tokens, where a first word after only those has no space.
        context = context[-CONTEXT_TOKENS:]
        self.context = [token for token in context if token not in detokenizer.special_texts]
        self.window: list[int] = []
        self.shown = 0  # characters of the window's text
        self.held, self.stopped = "", False
        self.stop = set(stop)
        if stop and not special:  # a stop string may have a special token, which this text lacks
            self.stop |= {_without(text, detokenizer) for text in stop} - {""}

    def add(self, token: int) -> str:
        if self.stopped or (self.window and all(map(self._has_no_text, (token, self.window[-1])))):
            return ""
        if len(self.window) == _MOST:
            self.context, self.window = [], self.window[-_FEWEST:]
            self.shown = len(self._settled())
        self.window.append(token)
        text = self._settled()
        self.held, self.shown = self.held + text[self.shown :], max(len(text), self.shown)
        found = [at for stop in self.stop if (at := self.held.find(stop)) >= 0]
        end, self.stopped = min([*found, partial_start(self.held, self.stop)]), bool(found)
        piece, self.held = self.held[:end], self.held[end:]
        return piece

    def _settled(self) -> str:
        text = self.detokenizer.decode(self.window, self.context, self.special)
        return text.removesuffix("\ufffd")

    def _has_no_text(self, token: int) -> bool:
        """A model's vocabulary may be padded beyond its tokenizer's."""
        if token in self.detokenizer.special_texts:
            return not self.special
        return self.detokenizer.tokenizer.convert_ids_to_tokens(token) is None


def partial_start(text: str, markers: set[str]) -> int:
    """Where the text ends with a part of some marker; or else its length."""
    first = len(text)
    for marker in markers:
        at = max(len(text) - len(marker) + 1, 0)
        while (at := text.find(marker[0], at, first)) >= 0:
            if marker.startswith(text[at:]):
                first = at
            at += 1
    return first


def _without(text: str, detokenizer: Detokenizer) -> str:
    for special in detokenizer.special_texts.values():
        text = text.replace(special, "")
    return text
