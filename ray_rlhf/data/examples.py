"""Tokenising items for the offline algorithms."""

import sys
from collections.abc import Callable, Sequence

from ray_rlhf.config.limits import or_unlimited
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import Dropped, InputError
from ray_rlhf.core.records import Messages, Tokens
from ray_rlhf.data.encoding import Encoder
from ray_rlhf.data.items import Item, assistant_turn
from ray_rlhf.data.plain_text import is_conversation
from ray_rlhf.data.row_counts import RowCounts, TooLong
from ray_rlhf.data.truncation import (
    FEWER_IMAGE_TOKENS,
    IMAGES_TOO_LONG,
    check_omissions,
    shorten,
    shorten_prompt,
    with_contents,
)
from ray_rlhf.text.conversation import reasoning_and_answer
from ray_rlhf.text.masks import HIDDEN_CALL


class ExampleEncoder:
    """An item goes in, and its sequences come out, within the limits. May raise `Dropped`."""

    def __init__(self, config: Config, encoder: Encoder) -> None:
        self.encoder, self.settings, self.classifies = encoder, config.data, config.classifies
        self.context = encoder.context or sys.maxsize
        self.prompt_limit = min(or_unlimited(config.data.max_prompt_tokens), self.context)
        self.response_limit = min(or_unlimited(config.data.max_response_tokens), self.context)
        self.needs_text = config.algorithm.learns_from != "pairs"  # one of a pair may be empty

    def __call__(self, item: Item, counts: RowCounts) -> list[Tokens]:
        if item.images and self.classifies:
            raise InputError("the row has an image, but a reward model reads only text")
        item = self.encoder.with_bare_replies(self.encoder.with_tools(item))
        if not all(item.replies) or (self.needs_text and not _says_something(item.replies[0])):
            raise Dropped("there is no response")
        if item.prompt == []:
            raise Dropped("nothing comes before the response")
        if _alike(item.replies):
            raise Dropped("chosen and rejected are the same")
        omissions = {
            omitted for reply in item.replies for omitted in self.encoder.omissions(item, reply)
        }
        if HIDDEN_CALL in omissions:
            raise Dropped(HIDDEN_CALL)
        sequences = [self._encode(item, reply, omissions.add) for reply in item.replies]
        if _alike(sequences):
            raise Dropped("chosen and rejected differ only in what the chat template leaves out")
        check_omissions(omissions, self.encoder)
        for omission in sorted(omissions):
            counts.shorten(item, omission)
        longest = max(len(sequence.ids) for sequence in sequences)
        if longest <= min(self.prompt_limit, self.response_limit):
            return sequences

        prompt = self._prompt_length(item)
        prompt_limit, response_limit = self._limits(prompt, longest - prompt)
        if prompt <= prompt_limit and longest - prompt <= response_limit:
            return sequences
        reason, advice = self._why_too_long(item, prompt, longest - prompt)
        if not self.settings.truncates:
            advice = FEWER_IMAGE_TOKENS if item.images else advice
            raise TooLong(reason, f"{advice}, or set data.truncate to left or right")
        fitted = self._fit(item, prompt_limit, response_limit)
        if fitted is None and item.images:
            raise TooLong(IMAGES_TOO_LONG, FEWER_IMAGE_TOKENS)
        if fitted is None:
            raise Dropped("the templates alone fill the limits on tokens")
        if _alike(fitted):
            raise Dropped("chosen and rejected differ only past the limit on tokens")
        counts.shorten(item, reason)
        return fitted

    def _why_too_long(self, item: Item, prompt: int, response: int) -> tuple[str, str]:
        """The reason, and how to keep the row whole."""
        for part, length in ("response", response), ("prompt", prompt):
            setting = f"max_{part}_tokens"
            if length > (limit := or_unlimited(getattr(self.settings, setting))):
                return (
                    f"the {part} is over {limit} tokens (data.{setting})",
                    f"raise data.{setting}",
                )
        advice = "choose a model with a longer context"
        if item.raw and is_conversation(item.replies[0][0]["content"]):
            advice = f"give each conversation its own row, or {advice}"
        elif item.raw:
            advice = "lower data.chunk_chars"
        return f"the row is over {self.context} tokens (the model's context)", advice

    def _limits(self, prompt: int, response: int) -> tuple[int, int]:
        """In a shared context the response has priority, but the prompt gets up to a quarter."""
        prompt_limit, response_limit = self.prompt_limit, self.response_limit
        if self.encoder.seq2seq:
            return prompt_limit, response_limit
        reserved = min(prompt, prompt_limit, self.context // 4)
        response_limit = min(response_limit, self.context - reserved)
        return min(prompt_limit, self.context - min(response, response_limit)), response_limit

    def _fit(self, item: Item, prompt_limit: int, response_limit: int) -> list[Tokens] | None:
        cut: Item | None = item
        if self._prompt_length(item) > prompt_limit:
            cut = shorten_prompt(item, self.encoder, self._prompt_length, prompt_limit)
        if cut is None:
            return None
        limit = self._prompt_length(cut) + response_limit
        fitted = [self._fit_reply(cut, reply, limit) for reply in cut.replies]
        whole = [sequence for sequence in fitted if sequence and sequence.spans]
        return whole if len(whole) == len(fitted) else None

    def _fit_reply(self, item: Item, reply: Messages, limit: int) -> Tokens | None:
        if not self.classifies:  # a response that was cut off did not end, so it has no end token
            tokens = self._encode(item, reply)
            spans = [(start, min(end, limit)) for start, end in tokens.spans if start < limit]
            if not self.encoder.placeholders.spelled.keys().isdisjoint(tokens.ids[limit - 1 :]):
                return None  # a later turn has an image
            return Tokens(tokens.ids[:limit], spans, images=tokens.images)

        def encode(last_first: Sequence[str]) -> Tokens:
            return self._encode(item, with_contents(reply, last_first[::-1]))

        texts = [turn["content"] for turn in reversed(reply)]
        cut = shorten(self.encoder.tokenizer, texts, lambda p: len(encode(p).ids), limit, False)
        return None if cut is None else encode(cut)

    def _encode(
        self, item: Item, reply: Messages, note: Callable[[str], None] = lambda omission: None
    ) -> Tokens:
        if not self.classifies:
            return self.encoder.exchange(item, reply, note)
        ids = self.encoder.whole(item.prompt, reply, item.template_arguments)
        return Tokens(ids, [(len(ids) - 1, len(ids))])

    def _prompt_length(self, item: Item) -> int:
        if not self.classifies:
            return len(self.encoder.prompt(item, may_prefill=False))
        # With the markup around the response. Some templates refuse an empty one.
        reply = assistant_turn("?" if self.encoder.chat else "")
        ids = self.encoder.whole(item.prompt, reply, item.template_arguments, continued=True)
        return len(ids) - self.encoder.chat


def _says_something(reply: Messages) -> bool:
    return any(any(reasoning_and_answer(turn)) or "tool_calls" in turn for turn in reply)


def _alike(pair: Sequence[object]) -> bool:
    return len(pair) == 2 and pair[0] == pair[1]
