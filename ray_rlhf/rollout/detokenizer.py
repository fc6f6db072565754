"""The text of responses, for rewards and people. The learner never sees it."""

from collections.abc import Sequence

import transformers as hf


class Detokenizer:
    def __init__(self, tokenizer: hf.PreTrainedTokenizerBase, stop: Sequence[str]) -> None:
        self.tokenizer, self.stop = tokenizer, stop
        # A token holds at least a byte, and the first one decoded may lose its leading space.
        self._window = max((len(text.encode()) for text in stop), default=0) + 1

    def stopped(self, context: list[int], response: list[int]) -> bool:
        """Whether the response's latest tokens complete a stop string."""
        before = (context[-4:] + response)[: -min(self._window, len(response))]
        tail = self.after(before, response[-self._window :], special=True)
        return any(text in tail for text in self.stop)

    def text(self, context: list[int], response: list[int], special: bool = False) -> str:
        """The response up to its first stop string. Special tokens are left out by default."""
        text = self.after(context, response, special)
        return text[: min((text.find(s) for s in self.stop if s in text), default=None)]

    def after(self, context: list[int], ids: list[int], special: bool = False) -> str:
        """Decoded alone, a first word would lose the space that joins it to its context."""
        before, joined = (
            self.tokenizer.decode(
                tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
            )
            for tokens in (context[-4:], context[-4:] + ids)
        )
        return joined[len(before) :]
