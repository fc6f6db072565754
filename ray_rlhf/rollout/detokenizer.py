"""The text of responses, for rewards and people. The learner never sees it."""

from collections.abc import Sequence

import transformers as hf


class Detokenizer:
    def __init__(self, tokenizer: hf.PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer

    def stopped(self, context: list[int], response: list[int], stop: Sequence[str]) -> bool:
        """Whether the response's latest tokens complete a stop string."""
        # A token holds at least a byte, and the first one decoded may lose its leading space.
        window = max(len(text.encode()) for text in stop) + 1
        before = (context[-4:] + response)[: -min(window, len(response))]
        tail = self.after(before, response[-window:], special=True)
        return any(text in tail for text in stop)

    def text(
        self, context: list[int], response: list[int], stop: Sequence[str], special: bool = False
    ) -> str:
        """The response up to its first stop string. Special tokens are left out by default."""
        text = self.after(context, response, special)
        return text[: min((text.find(own) for own in stop if own in text), default=None)]

    def after(self, context: list[int], ids: list[int], special: bool = False) -> str:
        """Decoded alone, a first word would lose the space that joins it to its context."""
        before, joined = (
            self.tokenizer.decode(
                tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
            )
            for tokens in (context[-4:], context[-4:] + ids)
        )
        return joined[len(before) :]
