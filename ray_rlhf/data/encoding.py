"""Applying the chat template and the tokenizer, and finding the tokens that are in the loss."""

from bisect import bisect_left, bisect_right
from functools import cached_property
from typing import Any

import transformers as hf

from ray_rlhf.config.data import DataSettings
from ray_rlhf.data.items import Item, as_messages, assistant_turn, is_supervised, with_system_prompt
from ray_rlhf.errors import InputError
from ray_rlhf.models import chat
from ray_rlhf.records import Messages, Span, Tokens

_NEEDS_TEMPLATE = "needs a chat template, and this tokenizer has none; set model.headers"


class Encoder:
    """Text or messages go in, and token ids come out. `exchange` also gives the loss spans."""

    def __init__(
        self,
        tokenizer: hf.PreTrainedTokenizerBase,
        settings: DataSettings,
        seq2seq: bool = False,
        context: int | None = None,
    ) -> None:
        """`context` is how many tokens the model holds, if it has a limit."""
        self.tokenizer, self.settings = tokenizer, settings
        self.seq2seq, self.context = seq2seq, context
        self.chat = bool(tokenizer.chat_template)
        self.end: int = tokenizer.eos_token_id
        if seq2seq:  # the decoder's EOS stays its own, whatever the chat template uses
            self.end = (tokenizer(text_target="").input_ids or [self.end])[-1]
        if settings.system_prompt and not self.chat:
            raise InputError(f"data.system_prompt {_NEEDS_TEMPLATE}")

    def prompt(self, content: str | Messages, raw: bool = False) -> list[int]:
        """The ids to sample a response after. `raw` text does not go through the chat template."""
        if self.chat and not raw:
            messages = as_messages(content)
            prefilled = messages[-1]["role"] == "assistant"
            options = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled}
            return self._bare(self._render(messages, **options))
        if not isinstance(content, str):
            raise InputError(f"a conversation {_NEEDS_TEMPLATE}")
        ids = self.tokenizer.encode(content)
        if ids[:2] == [self.tokenizer.bos_token_id] * 2:  # the text came with its own
            del ids[0]
        closed = ids[-1:] == [self.end] and not content.endswith(self.tokenizer.eos_token)
        if closed and not self.seq2seq:
            del ids[-1]  # the response must continue the text
        start = self.tokenizer.bos_token_id
        return ids or [self.end if start is None else start]  # a first word needs a token before it

    def exchange(self, item: Item, reply: Messages) -> Tokens:
        """The prompt's tokens exactly as the sampler would get them, and then the reply's."""
        response = reply[-1]["content"]
        if self.chat and not item.raw:
            return self._conversation(item, reply)
        if len(reply) > 1:
            raise InputError(f"a conversation {_NEEDS_TEMPLATE}")
        before = self.prompt(item.prompt, raw=True)
        if self.seq2seq:
            return self._closed(before, self.tokenizer(text_target=response).input_ids, item.ends)
        if not (str(item.prompt)[-1:].isspace() or response[:1].isspace()):
            response = item.separator + response
        whole = self.prompt(f"{item.prompt}{response}", raw=True)
        return self._closed(before, self._following(before, whole, response), item.ends)

    def whole(self, content: str | Messages, reply: Messages, continued: bool = False) -> list[int]:
        """What a reward model reads. `continued`: the reply may begin in the middle of a word."""
        turns = [*as_messages(content), *reply]
        if self.chat:
            return self._bare(self._render(turns))
        before, response = "\n".join(turn["content"] for turn in turns[:-1]), turns[-1]["content"]
        joined = continued or not before or before[-1].isspace() or response[:1].isspace()
        return self.tokenizer.encode(before + ("" if joined else " ") + response) or [self.end]

    def hides_tool_calls(self, turns: Messages) -> bool:
        if not any("tool_calls" in turn for turn in turns):
            return False
        bare = [{key: turn[key] for key in turn if key != "tool_calls"} for turn in turns]
        return not self.chat or self._render(turns) == self._render(bare)

    def _conversation(self, item: Item, reply: Messages) -> Tokens:
        prompt, response = as_messages(item.prompt), reply[-1]["content"]
        turns = [*prompt, *reply[:-1]]
        opening = self._render(turns, add_generation_prompt=True)
        before = self._bare(opening)
        if self.seq2seq:
            return self._closed(before, self.tokenizer(text_target=response).input_ids)

        text = self._render([*turns, reply[-1]])
        tail = text[len(opening) :] if text.startswith(opening) else response + self._closing.text
        after = self._following(before, self._bare(opening + tail), tail)
        if self._closing.token in after:  # a line break may follow it
            end = len(before + after) - after[::-1].index(self._closing.token)
            last = Tokens(before + after, [(len(before), end)])
        else:
            last = self._closed(before, after)
        supervised_turns = range(0 if item.supervises_prompt else len(prompt), len(turns))
        earlier = [index for index in supervised_turns if is_supervised(turns[index])]
        return Tokens(last.ids, self._spans(turns, earlier, opening) + last.spans)

    def _spans(self, turns: Messages, supervised_turns: list[int], text: str) -> list[Span]:
        """The token spans of the supervised turns in `text`, with their end tokens.

        Rendering with a marker instead of each such turn shows the markup between them.
        """
        if not supervised_turns:
            return []
        marked = [
            assistant_turn(chat.MARK)[0] if i in supervised_turns else t
            for i, t in enumerate(turns)
        ]
        first, *between = self._render(marked, add_generation_prompt=True).split(chat.MARK)
        offsets = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        spans, start = [], len(first)
        starts, ends = zip(*offsets.get("offset_mapping") or [(0, 0)], strict=True)
        for markup in between:
            end = text.find(markup, start)
            if end < 0 or not text.startswith(first) or not ends[-1]:
                raise InputError("this tokenizer and template do not show where earlier turns lie")
            closed = end + len(self._closing.through) * markup.startswith(self._closing.through)
            spans.append((max(bisect_right(ends, start), 1), bisect_left(starts, closed)))
            start = end + len(markup)
        return [(begin, end) for begin, end in spans if begin < end]

    def _following(self, before: list[int], whole: list[int], text: str) -> list[int]:
        """The tokens of `text` after `before`. If a token straddles the join, tokenise it alone."""
        return whole[len(before) :] if whole[: len(before)] == before else self._bare(text)

    def _closed(self, before: list[int], response: list[int], ends: bool = True) -> Tokens:
        ids = before + (response[:-1] if response[-1:] == [self.end] else response)
        if ends or len(ids) == len(before):
            ids.append(self.end)
        return Tokens(ids, [(len(before), len(ids))])

    @cached_property
    def _closing(self) -> chat.Closing:
        return chat.closing(self.tokenizer, **self.settings.chat_template_kwargs)

    def _render(self, messages: Messages, **options: Any) -> str:
        options |= self.settings.chat_template_kwargs
        return chat.render(
            self.tokenizer, with_system_prompt(self.settings.system_prompt, messages), **options
        )

    def _bare(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)
