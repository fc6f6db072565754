"""From tokens to text, for rewards, stop strings and people. The learner never sees it."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import groupby

import transformers as hf
from transformers.convert_slow_tokenizer import bytes_to_unicode

CONTEXT_TOKENS = 4  # of those before a text, as many as decide how it begins
_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}


class Detokenizer:
    """Decodes any run of tokens, even one that starts or ends inside a character.

    Only the bytes that are no character become U+FFFD. Spaces are never cleaned up.
    """

    def __init__(self, tokenizer: hf.PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._token_of_byte, self._byte_of_token = _byte_tokens(tokenizer)

    def decode(self, ids: list[int], context: Sequence[int] = (), special: bool = True) -> str:
        """The text that `ids` add to their context. Alone, a first word would lose its space."""
        start = self.whole_characters(context[-CONTEXT_TOKENS:])
        before, joined = (
            self.tokenizer.decode(
                tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
            )
            for tokens in (start, start + self.whole_characters(ids))
        )
        return joined[len(before) :]

    def token_bytes(self, token: int, context: Sequence[int] = ()) -> bytes:
        """What one token adds to its context. That may be only part of a character."""
        if token in self._byte_of_token:
            return bytes([self._byte_of_token[token]])
        if self._is_byte_level and token not in self._added:
            name = self.tokenizer.convert_ids_to_tokens(token) or ""
            if _BYTE_OF_LETTER.keys() >= set(name):
                return bytes(_BYTE_OF_LETTER[letter] for letter in name)
        return self.decode([token], context).encode()

    def stopped(self, ids: list[int], start: int, context: list[int], stop: Sequence[str]) -> bool:
        """Whether the last of `ids[start:]` completes a stop string. It reads only a few tokens."""
        # A token holds at least a byte, and the first one may end a character of the context.
        first = max(len(ids) - max(len(text.encode()) for text in stop) - 1, start)
        before = context[-CONTEXT_TOKENS:] + ids[max(first - CONTEXT_TOKENS, 0) : first]
        tail = self.decode(ids[first:], before)
        return any(text in tail for text in stop)

    def response(self, ids: list[int], context: list[int], stop: Sequence[str]) -> tuple[str, str]:
        """The text up to its first stop string, without special tokens and with them."""
        text, raw = (self.decode(ids, context, special) for special in (False, True))
        kept = _before_any(raw, stop)
        removed = raw[len(kept) :]  # a stop string may have a special token, which `text` lacks
        for token in self.special_texts.keys() & ids:
            removed = removed.replace(self.special_texts[token], "")
        return _before_any(text.removesuffix(removed), stop), kept

    def whole_characters(self, ids: Sequence[int]) -> list[int]:
        """The tokens, with those of U+FFFD in place of byte tokens that spell no character.

        For one such byte, a tokenizer would replace every character in that run of byte tokens.
        """
        mended: list[int] = []
        for are_bytes, run in groupby(ids, self._byte_of_token.__contains__):
            if are_bytes:
                text = bytes(self._byte_of_token[token] for token in run).decode(errors="replace")
                mended += [self._token_of_byte[byte] for byte in text.encode()]
            else:
                mended += run
        return mended

    @cached_property
    def special_texts(self) -> dict[int, str]:
        added = self.tokenizer.added_tokens_decoder
        return {number: token.content for number, token in added.items() if token.special}

    @cached_property
    def _added(self) -> set[int]:
        return set(self.tokenizer.added_tokens_decoder)

    @cached_property
    def _is_byte_level(self) -> bool:
        """Whether its tokens' names have a letter for each byte, as GPT-2's do."""
        return bool(self.tokenizer.convert_tokens_to_string(["Ã©"]) == "é")


@lru_cache(maxsize=4)
def _byte_tokens(tokenizer: hf.PreTrainedTokenizerBase) -> tuple[dict[int, int], dict[int, int]]:
    """Each byte's token and the reverse, if the tokenizer falls back on bytes as Llama 2's does."""
    tokens = tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in range(256)])
    unknown = None, tokenizer.unk_token_id
    by_byte = {byte: token for byte, token in enumerate(tokens) if token not in unknown}
    return by_byte, {token: byte for byte, token in by_byte.items()}


def _before_any(text: str, stop: Sequence[str]) -> str:
    return text[: min((text.find(string) for string in stop if string in text), default=None)]
