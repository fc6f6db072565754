"""Applying the chat template and the tokenizer, and finding the tokens that are in the loss."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from typing import Any

import transformers as hf

from ray_rlhf.config.data import DataSettings
from ray_rlhf.core.errors import Dropped, InputError
from ray_rlhf.core.images import Images
from ray_rlhf.core.records import Messages, Tokens
from ray_rlhf.data.items import Item, as_messages, with_system_prompt
from ray_rlhf.data.placeholders import Placeholders
from ray_rlhf.data.written_markup import WrittenMarkup
from ray_rlhf.text.conversation import REASONING_KEYS, is_supervised
from ray_rlhf.text.image_marks import MARKS, images_in
from ray_rlhf.text.masks import HIDDEN_CALL, Masked, mask_answer, mask_conversation, with_one_prompt
from ray_rlhf.text.template import ChatTemplate

_NEEDS_TEMPLATE = "needs a chat template, and this tokenizer has none; set model.headers"
HIDDEN_TOOLS = "the chat template leaves out the row's tools"
_HIDDEN_SYSTEM = "the prompt is templated already, without the row's system prompt"


class Encoder:
    """Text or messages go in, and token ids come out. `exchange` also gives the loss spans."""

    def __init__(
        self,
        tokenizer: hf.PreTrainedTokenizerBase,
        settings: DataSettings,
        seq2seq: bool = False,
        context: int | None = None,
        tools: list[dict[str, Any]] | None = None,
        placeholders: Placeholders | None = None,
    ) -> None:
        """`context` is how many tokens the model holds, if it has a limit. `tools` are `env`'s."""
        self.tokenizer, self.settings, self.tools = tokenizer, settings, tools
        self.placeholders = placeholders or Placeholders(tokenizer)
        self.seq2seq, self.context = seq2seq, context
        self.chat, self.template = bool(tokenizer.chat_template), ChatTemplate(tokenizer, settings)
        self.end: int = tokenizer.eos_token_id
        self.added = set(tokenizer.added_tokens_decoder)
        self.written = WrittenMarkup(self.template)
        if seq2seq:  # the decoder's EOS stays its own, whatever the chat template uses
            self.end = (tokenizer(text_target="").input_ids or [self.end])[-1]
        self.adds_end = tokenizer.encode("a")[-1:] == [self.end] != self._bare("a")[-1:]
        if settings.system_prompt and not self.chat:
            raise InputError(f"data.system_prompt {_NEEDS_TEMPLATE}")

    def prompt(self, item: Item, may_prefill: bool = True) -> list[int]:
        """The ids to sample a response after. A last turn by the assistant is continued."""
        item = self._escaped(item)
        if item.raw or not self.chat:
            return self._plain(item.prompt)
        if text := self.written.prompt(item.prompt):
            return self._bare(text)
        turns = self.turns(item.prompt)
        prefills = may_prefill and turns[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not prefills, "continue_final_message": prefills}
        text = self.template.render(turns, **item.template_arguments | options)
        return self._bare(text, images_in(turns, item.images) if item.images else ())

    def with_tools(self, item: Item) -> Item:
        """The item with `env`'s tools, unless it has its own."""
        if not self.tools or "tools" in item.template_arguments:
            return item
        return replace(item, template_arguments=item.template_arguments | {"tools": self.tools})

    def with_bare_replies(self, item: Item) -> Item:
        """The item without the markup that its replies came with, since ours will be added."""
        if item.raw:
            return item
        replies = [
            [
                turn | {"content": self.written.answer(turn["content"], item.prompt)}
                for turn in reply
            ]
            for reply in (*item.replies, *item.pair)
        ]
        return replace(
            item, replies=replies[: len(item.replies)], pair=replies[len(item.replies) :]
        )

    def exchange(
        self, item: Item, reply: Messages, note: Callable[[str], None] = lambda omission: None
    ) -> Tokens:
        """The prompt's tokens exactly as the sampler would get them, and then the reply's.

        `note` is told of anything that the template leaves out of a supervised turn.
        """
        if item.images:
            item, reply = self._escaped(item), self.placeholders.escaped(reply)
        response = reply[-1]["content"]
        if item.raw:
            return self._document(item, response)
        if self.chat:
            return self._conversation(item, reply, note)
        if len(reply) > 1:
            raise InputError(f"a conversation {_NEEDS_TEMPLATE}")
        return self._continuation(item, response, ends=True)

    def whole(
        self,
        content: str | Messages,
        reply: Messages,
        arguments: dict[str, Any],
        continued: bool = False,
    ) -> list[int]:
        """What a reward model reads. `continued`: the reply may begin in the middle of a word."""
        if prompt := self.written.prompt(content):
            return self._bare(mask_answer(self.template, prompt, _only_text(reply)).text)
        if self.chat:
            return self._bare(self.template.render([*self.turns(content), *reply], **arguments))
        turns = [*as_messages(content), *reply]
        before, response = "\n".join(turn["content"] for turn in turns[:-1]), turns[-1]["content"]
        joined = continued or not before or before[-1].isspace() or response[:1].isspace()
        return self._with_specials(before + ("" if joined else " ") + response) or [self.end]

    def omissions(self, item: Item, reply: Messages) -> list[str]:
        """Whether the template leaves out the row's tool schemas or any of its tool calls."""
        if text := self.written.prompt(item.prompt):
            tools = item.template_arguments.get("tools", ())
            parts = [(HIDDEN_TOOLS, tool["function"].get("name", "")) for tool in tools]
            systems = (turn for turn in as_messages(item.prompt) if turn["role"] == "system")
            parts += [(_HIDDEN_SYSTEM, turn["content"].strip()) for turn in systems]
            return sorted({omission for omission, part in parts if part not in text})
        turns = [*self.turns(item.prompt), *reply]
        hidden = "tools" in item.template_arguments, any("tool_calls" in turn for turn in turns)
        if self.chat and any(hidden):
            hidden = self.template.omissions(turns, item.template_arguments)
        return list(compress((HIDDEN_TOOLS, HIDDEN_CALL), hidden))

    def turns(self, content: str | Messages) -> Messages:
        """The messages for the chat template, which will write their BOS and end tokens."""
        written = self.written
        if written.prompt(content):
            raise InputError("the prompt is templated already, but episodes need its messages")
        bare = [
            turn | {"content": written.without_end(written.without_start(turn["content"]))}
            for turn in as_messages(content)
        ]
        return with_system_prompt(self.settings.system_prompt, bare)

    def _escaped(self, item: Item) -> Item:
        """The item, ready to render. Raises if the model cannot be shown its images."""
        if not item.images:
            return item
        names = "prompt", "replies", "pair", "template_arguments"
        parts = {name: self.placeholders.escaped(getattr(item, name)) for name in names}
        if not self.chat:
            raise InputError("an image needs a chat template; set model.chat_template")
        for turn in as_messages(item.prompt):
            if self.written.templated(MARKS.sub("", turn["content"])):
                raise InputError("the prompt is templated already, but images need its messages")
        return replace(item, **parts)

    def _document(self, item: Item, text: str) -> Tokens:
        ended = self.written.through_end(text) if item.ends else None
        text, ends = ended or text, item.ends and not ended
        whole = None if item.prompt or self.seq2seq else self.written.templated(text)
        if whole:
            ids = self._bare(whole) + ([self.end] if ends else [])
            return Tokens(ids, [(1, len(ids))])
        if item.prompt:
            text = self.written.without_start(text)
        return self._continuation(item, text, ends or text.endswith(self.tokenizer.eos_token))

    def _continuation(self, item: Item, response: str, ends: bool) -> Tokens:
        before = self._plain(item.prompt)
        if self.seq2seq:
            response = response.removesuffix(self.tokenizer.eos_token)
            return self._closed(before, self.tokenizer(text_target=response).input_ids, ends)
        if not (str(item.prompt)[-1:].isspace() or response[:1].isspace()):
            response = item.separator + response
        whole = self._plain(f"{item.prompt}{response}")
        # If a token straddles the join, the response is tokenised alone.
        after = whole[len(before) :] if whole[: len(before)] == before else self._bare(response)
        return self._closed(before, after, ends)

    def _with_specials(self, text: str) -> list[int]:
        """With the tokenizer's own BOS and end tokens, unless the text came with them."""
        ids = self.placeholders.as_text(self.tokenizer.encode(text))
        if ids[:2] == [self.tokenizer.bos_token_id] * 2:
            del ids[0]
        if self.adds_end and ids[-2:] == [self.end] * 2:
            del ids[-1]
        return ids

    def _plain(self, text: str | Messages) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"a conversation {_NEEDS_TEMPLATE}")
        ids = self._with_specials(text)
        if text.strip() and not ids:
            raise InputError(f"the model's tokenizer has no token for {text!r:.80}")
        closed = ids[-1:] == [self.end] and not text.endswith(self.tokenizer.eos_token)
        if closed and not self.seq2seq:
            del ids[-1]  # the response must continue the text
        start = self.tokenizer.bos_token_id
        return ids or [self.end if start is None else start]  # a first word needs a token before it

    def _conversation(self, item: Item, reply: Messages, note: Callable[[str], None]) -> Tokens:
        templated = self.written.prompt(item.prompt)
        if self.seq2seq:
            if "tool_calls" in reply[-1]:
                raise Dropped("a seq2seq model's response cannot be a tool call")
            arguments = item.template_arguments | {"add_generation_prompt": True}
            before = templated or self.template.render(
                [*self.turns(item.prompt), *reply[:-1]], **arguments
            )
            response = self.tokenizer(text_target=reply[-1]["content"]).input_ids
            return self._closed(self._bare(before), response)
        if templated:
            return self._tokenized(mask_answer(self.template, templated, _only_text(reply)))
        sides = item.pair or item.replies
        if reply in sides and len({_reasoning_kind(side) for side in sides}) > 1:
            both = with_one_prompt([self._masked(item, side) for side in sides])
            masked = both[sides.index(reply)]
        else:
            masked = self._masked(item, reply)
        for omission in sorted(masked.omissions):
            note(omission)
        turns = [*as_messages(item.prompt), *reply]
        return self._tokenized(masked, images_in(turns, item.images) if item.images else ())

    def _masked(self, item: Item, reply: Messages) -> Masked:
        prompt = self.turns(item.prompt)
        turns = [*prompt, *reply]
        earlier = range(0 if item.supervises_prompt else len(prompt), len(turns) - 1)
        supervised = [*(index for index in earlier if is_supervised(turns[index])), len(turns) - 1]
        return mask_conversation(self.template, turns, supervised, item.template_arguments)

    def _tokenized(self, masked: Masked, images: Images = ()) -> Tokens:
        text, prompt, encode = masked.text, masked.prompt, self.placeholders.encode
        if images and any(self.placeholders.processor.marker in text[a:b] for a, b in masked.spans):
            raise Dropped("the loss mask takes in an image")
        ids, offsets = encode(text, images)
        before = self._bare(prompt, images) if masked.spans[-1][0] == len(prompt) else []
        if before and text.startswith(prompt) and ids[: len(before)] != before:
            # A token straddles the join, which the sampler could never write.
            (_, early), (after, late) = encode(prompt, images), encode(text[len(prompt) :])
            shifted = [(start + len(prompt), end + len(prompt)) for start, end in late]
            ids, offsets = before + after, early + shifted
        starts, ends = zip(*offsets, strict=True)
        spans = [(max(bisect_right(ends, a), 1), bisect_left(starts, b)) for a, b in masked.spans]
        start, end = spans.pop()
        if not masked.ended or self.added.isdisjoint(ids[max(start, end - 3) : end]):
            ids = [*ids, self.end]  # the template gives its last turn no end token
            end = len(ids)
        spans = [(a, b) for a, b in spans if a < b] + [(min(start, end - 1), end)]
        return Tokens(ids, spans, images=images)

    def _closed(self, before: list[int], response: list[int], ends: bool = True) -> Tokens:
        ids = before + (response[:-1] if response[-1:] == [self.end] else response)
        if ends or len(ids) == len(before):
            ids.append(self.end)
        return Tokens(ids, [(len(before), len(ids))])

    def _bare(self, text: str, images: Images = ()) -> list[int]:
        if images:
            return self.placeholders.encode(text, images)[0]
        return self.placeholders.as_text(self.tokenizer.encode(text, add_special_tokens=False))


def _only_text(reply: Messages) -> str:
    if len(reply) > 1 or reply[0].keys() & {"tool_calls", *REASONING_KEYS}:
        raise InputError("the prompt is templated already, so its response should be text too")
    return str(reply[0]["content"])


def _reasoning_kind(reply: Messages) -> tuple[bool, bool, bool]:
    """What decides whether a template writes a `<think>` block before the reply's first turn."""
    first = reply[0]
    return any(map(first.get, REASONING_KEYS)), "</think>" in first["content"], len(reply) > 1
