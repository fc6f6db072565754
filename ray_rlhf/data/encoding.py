"""From a prompt's text or messages to the token ids that the policy reads."""

from collections.abc import Callable, Sequence

import jinja2
import transformers as hf

from ray_rlhf.config.settings import DataSettings
from ray_rlhf.errors import InputError, first_line
from ray_rlhf.records import Messages


class PromptEncoder:
    def __init__(
        self, tokenizer: hf.PreTrainedTokenizerBase, settings: DataSettings, seq2seq: bool
    ) -> None:
        self.tokenizer, self.settings, self.seq2seq = tokenizer, settings, seq2seq
        self.chat = bool(tokenizer.chat_template)
        if settings.system_prompt and not self.chat:
            raise InputError(
                "data.system_prompt needs a chat template, and this tokenizer has none; "
                "set model.chat_template, or use data.prompt_template"
            )

    def __call__(self, content: str | Messages) -> list[int]:
        if self.chat:
            return self.tokenizer.encode(self._render(content), add_special_tokens=False)
        if not isinstance(content, str):
            raise InputError("messages need a chat template; set model.chat_template")
        ids = self.tokenizer.encode(content)
        if ids[:2] == [self.tokenizer.bos_token_id] * 2:  # the text came with its own
            del ids[0]
        closed = ids[-1:] == [self.tokenizer.eos_token_id]
        if closed and not self.seq2seq and not content.endswith(self.tokenizer.eos_token):
            del ids[-1]  # the response has to carry the text on
        return ids

    def _render(self, content: str | Messages) -> str:
        messages = as_messages(content)
        if self.settings.system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.settings.system_prompt}, *messages]
        prefilled = messages[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled}
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, **options | self.settings.chat_template_kwargs
            )
        except (jinja2.TemplateError, ValueError) as error:
            raise InputError(f"the chat template fails: {first_line(error)}") from None


def as_messages(content: str | Messages) -> Messages:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def shorten(
    tokenizer: hf.PreTrainedTokenizerBase,
    pieces: Sequence[str],
    encode: Callable[[Sequence[str]], list[int]],
    limit: int,
    from_left: bool,
) -> list[int] | None:
    """`encode(pieces)` in at most `limit` tokens, by cutting one piece after another.

    Whatever `encode` puts around the pieces stays whole. None if that leaves no room for any text.
    """
    pieces = list(pieces)
    ids = encode(pieces)
    for index, piece in enumerate(pieces):
        if len(ids) <= limit:
            break
        tokens = tokenizer.encode(piece, add_special_tokens=False)
        while tokens and (excess := len(ids) - limit) > 0:
            tokens = tokens[excess:] if from_left else tokens[:-excess]
            text = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            pieces[index] = text.strip("\ufffd")  # half a character, where the cut fell inside one
            ids = encode(pieces)
    return ids if len(ids) <= limit and any(pieces) else None
