"""Applying the chat template and the tokenizer, and finding the tokens that are in the loss."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import transformers as hf

from ray_rlhf.config.data import DataSettings
from ray_rlhf.data.conversation import is_supervised
from ray_rlhf.data.items import Item, as_messages, with_system_prompt
from ray_rlhf.data.masks import HIDDEN_CALL, Masked, mask_conversation
from ray_rlhf.data.row_counts import Dropped
from ray_rlhf.data.template import ChatTemplate
from ray_rlhf.errors import InputError
from ray_rlhf.records import Messages, Tokens

_NEEDS_TEMPLATE = "needs a chat template, and this tokenizer has none; set model.headers"
_HIDDEN_TOOLS = "the chat template leaves out the row's tools"


class Encoder:
    """Text or messages go in, and token ids come out. `exchange` also gives the loss spans."""

    def __init__(
        self,
        tokenizer: hf.PreTrainedTokenizerBase,
        settings: DataSettings,
        seq2seq: bool = False,
        context: int | None = None,
        tools: list[dict[str, Any]] | None = None,
    ) -> None:
        """`context` is how many tokens the model holds, if it has a limit. `tools` are `env`'s."""
        self.tokenizer, self.settings, self.tools = tokenizer, settings, tools
        self.seq2seq, self.context = seq2seq, context
        self.chat, self.template = bool(tokenizer.chat_template), ChatTemplate(tokenizer, settings)
        self.end: int = tokenizer.eos_token_id
        self.added = set(tokenizer.added_tokens_decoder)
        if seq2seq:  # the decoder's EOS stays its own, whatever the chat template uses
            self.end = (tokenizer(text_target="").input_ids or [self.end])[-1]
        if settings.system_prompt and not self.chat:
            raise InputError(f"data.system_prompt {_NEEDS_TEMPLATE}")

    def prompt(self, item: Item, may_prefill: bool = True) -> list[int]:
        """The ids to sample a response after. A last turn by the assistant is continued."""
        if item.raw or not self.chat:
            return self._plain(item.prompt)
        turns = self.turns(item.prompt)
        prefills = may_prefill and turns[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not prefills, "continue_final_message": prefills}
        return self._bare(self.template.render(turns, **item.template_arguments | options))

    def with_tools(self, item: Item) -> Item:
        """The item with `env`'s tools, unless it has its own."""
        if not self.tools or "tools" in item.template_arguments:
            return item
        return replace(item, template_arguments=item.template_arguments | {"tools": self.tools})

    def exchange(
        self, item: Item, reply: Messages, note: Callable[[str], None] = lambda omission: None
    ) -> Tokens:
        """The prompt's tokens exactly as the sampler would get them, and then the reply's.

        `note` is told of anything that the template leaves out of a supervised turn.
        """
        response = reply[-1]["content"]
        if self.chat and not item.raw:
            return self._conversation(item, reply, note)
        if len(reply) > 1:
            raise InputError(f"a conversation {_NEEDS_TEMPLATE}")
        before = self._plain(item.prompt)
        if self.seq2seq:
            return self._closed(before, self.tokenizer(text_target=response).input_ids, item.ends)
        if not (str(item.prompt)[-1:].isspace() or response[:1].isspace()):
            response = item.separator + response
        whole = self._plain(f"{item.prompt}{response}")
        # If a token straddles the join, the response is tokenised alone.
        after = whole[len(before) :] if whole[: len(before)] == before else self._bare(response)
        return self._closed(before, after, item.ends)

    def whole(
        self,
        content: str | Messages,
        reply: Messages,
        arguments: dict[str, Any],
        continued: bool = False,
    ) -> list[int]:
        """What a reward model reads. `continued`: the reply may begin in the middle of a word."""
        if self.chat:
            return self._bare(self.template.render([*self.turns(content), *reply], **arguments))
        turns = [*as_messages(content), *reply]
        before, response = "\n".join(turn["content"] for turn in turns[:-1]), turns[-1]["content"]
        joined = continued or not before or before[-1].isspace() or response[:1].isspace()
        return self.tokenizer.encode(before + ("" if joined else " ") + response) or [self.end]

    def omissions(self, item: Item, reply: Messages) -> list[str]:
        """Whether the template leaves out the row's tool schemas or any of its tool calls."""
        turns = [*self.turns(item.prompt), *reply]
        hidden = "tools" in item.template_arguments, any("tool_calls" in turn for turn in turns)
        if self.chat and any(hidden):
            hidden = self.template.omissions(turns, item.template_arguments)
        return [_HIDDEN_TOOLS] * hidden[0] + [HIDDEN_CALL] * hidden[1]

    def turns(self, content: str | Messages) -> Messages:
        return with_system_prompt(self.settings.system_prompt, as_messages(content))

    def _plain(self, text: str | Messages) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"a conversation {_NEEDS_TEMPLATE}")
        ids = self.tokenizer.encode(text)
        if text.strip() and not ids:
            raise InputError(f"the model's tokenizer has no token for {text!r:.80}")
        if ids[:2] == [self.tokenizer.bos_token_id] * 2:  # the text came with its own
            del ids[0]
        closed = ids[-1:] == [self.end] and not text.endswith(self.tokenizer.eos_token)
        if closed and not self.seq2seq:
            del ids[-1]  # the response must continue the text
        start = self.tokenizer.bos_token_id
        return ids or [self.end if start is None else start]  # a first word needs a token before it

    def _conversation(self, item: Item, reply: Messages, note: Callable[[str], None]) -> Tokens:
        prompt, arguments = self.turns(item.prompt), item.template_arguments
        turns = [*prompt, *reply]
        if self.seq2seq:
            if "tool_calls" in reply[-1]:
                raise Dropped("a seq2seq model's response cannot be a tool call")
            before = self.template.render(turns[:-1], **arguments, add_generation_prompt=True)
            response = self.tokenizer(text_target=reply[-1]["content"]).input_ids
            return self._closed(self._bare(before), response)
        earlier = range(0 if item.supervises_prompt else len(prompt), len(turns) - 1)
        supervised = [*(index for index in earlier if is_supervised(turns[index])), len(turns) - 1]
        masked = mask_conversation(self.template, turns, supervised, arguments)
        for omission in sorted(masked.omissions):
            note(omission)
        return self._tokenized(masked)

    def _tokenized(self, masked: Masked) -> Tokens:
        text, prompt = masked.text, masked.prompt
        ids, offsets = self._with_offsets(text)
        before = self._bare(prompt) if masked.spans[-1][0] == len(prompt) else []
        if before and text.startswith(prompt) and ids[: len(before)] != before:
            # A token straddles the join, which the sampler could never write.
            (_, early), (after, late) = map(self._with_offsets, (prompt, text[len(prompt) :]))
            shifted = [(start + len(prompt), end + len(prompt)) for start, end in late]
            ids, offsets = before + after, early + shifted
        starts, ends = zip(*offsets, strict=True)
        spans = [(max(bisect_right(ends, a), 1), bisect_left(starts, b)) for a, b in masked.spans]
        start, end = spans.pop()
        if not masked.ended or self.added.isdisjoint(ids[max(start, end - 3) : end]):
            ids = [*ids, self.end]  # the template gives its last turn no end token
            end = len(ids)
        return Tokens(ids, [(a, b) for a, b in spans if a < b] + [(min(start, end - 1), end)])

    def _with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        found = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, return_attention_mask=False
        )
        if not found.get("offset_mapping"):
            raise InputError("a loss mask needs character offsets, which this tokenizer lacks")
        return found["input_ids"], found["offset_mapping"]

    def _closed(self, before: list[int], response: list[int], ends: bool = True) -> Tokens:
        ids = before + (response[:-1] if response[-1:] == [self.end] else response)
        if ends or len(ids) == len(before):
            ids.append(self.end)
        return Tokens(ids, [(len(before), len(ids))])

    def _bare(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)
