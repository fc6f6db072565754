"""From text or messages to the token ids that a model reads, and to where the loss falls."""

from bisect import bisect_left, bisect_right
from functools import cached_property
from typing import Any

import transformers as hf

from ray_rlhf.config.data import DataSettings
from ray_rlhf.data.items import Item, as_messages, is_taught, said_by_assistant, under_system
from ray_rlhf.errors import InputError
from ray_rlhf.models import chat
from ray_rlhf.records import Messages, Span, Tokens

_NEEDS_TEMPLATE = "needs a chat template, and this tokenizer has none; set model.headers"


class Encoder:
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
        if seq2seq:  # its decoder ends as it always has, whatever a template shows its encoder
            self.end = (tokenizer(text_target="").input_ids or [self.end])[-1]
        if settings.system_prompt and not self.chat:
            raise InputError(f"data.system_prompt {_NEEDS_TEMPLATE}")

    def prompt(self, content: str | Messages, raw: bool = False) -> list[int]:
        """What a response is sampled after. `raw` text goes through no chat template."""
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
            del ids[-1]  # the response has to carry the text on
        start = self.tokenizer.bos_token_id
        return ids or [self.end if start is None else start]  # a first word needs a token before it

    def exchange(self, item: Item, reply: Messages) -> Tokens:
        """The prompt's tokens just as the sampler would read them, and then the reply's."""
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
        taught = range(0 if item.teaches_prompt else len(prompt), len(turns))
        earlier = [index for index in taught if is_taught(turns[index])]
        return Tokens(last.ids, self._spans(turns, earlier, opening) + last.spans)

    def _spans(self, turns: Messages, taught: list[int], text: str) -> list[Span]:
        """The tokens of some of the turns that were rendered as `text`, with their end tokens.

        Rendered with a mark in place of each, the template shows what it puts between them.
        """
        if not taught:
            return []
        marked = [
            said_by_assistant(chat.MARK)[0] if i in taught else t for i, t in enumerate(turns)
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
        """`text` as it is tokenised in its place, unless a token there would straddle the join."""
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
            self.tokenizer, under_system(self.settings.system_prompt, messages), **options
        )

    def _bare(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)
