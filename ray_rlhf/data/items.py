"""The record that a row of any dataset format is read into."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ray_rlhf.core.images import Images
from ray_rlhf.core.records import Messages


@dataclass(frozen=True)
class Item:
    origin: str
    prompt: str | Messages
    # None, one, or a chosen and a rejected one. Each is the turns that follow the prompt.
    replies: list[Messages] = field(default_factory=list)
    reward: float | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    unused: Sequence[str] = ()  # the columns that were not read, and might matter
    fields: dict[str, str] = field(default_factory=dict)  # what a prompt template was filled with
    # For the chat template: the row's `tools`, and its own `chat_template_kwargs`.
    template_arguments: dict[str, Any] = field(default_factory=dict)
    system: str = ""  # from a column of its own
    separator: str = ""  # goes between prompt and reply, if the reply continues the text
    supervises_prompt: bool = False  # the loss falls on the prompt's assistant turns too
    raw: bool = False  # part of a document, to which no chat template applies
    starts: bool = True  # false for a chunk that is not its document's first
    ends: bool = True  # false for a chunk that is not its document's last
    source: int = 0  # the position of its data set in a list of them
    eval_set: str | None = None  # its name in `data.eval_sets`
    dropped: str | None = None  # why the row is left out; it is counted when rows are tokenised
    advice: str = ""  # how to keep a row that is `dropped`
    pair: Sequence[Messages] = ()  # both replies, where a pair was made into two rows
    images: Images = ()  # each that a mark in the prompt or the replies stands for, once

    @property
    def has_prompt(self) -> bool:
        return any(turn["content"].strip() for turn in as_messages(self.prompt))

    @property
    def conversational(self) -> bool:
        structured = any(
            len(reply) > 1 or len(turn) > 2 for reply in self.replies for turn in reply
        )
        structured = structured or bool(self.images)
        return isinstance(self.prompt, list) or structured or "tools" in self.template_arguments


def as_messages(content: str | Messages) -> Messages:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def assistant_turn(text: str) -> Messages:
    return [{"role": "assistant", "content": text}]


def with_system_prompt(system: str | None, messages: Messages) -> Messages:
    """The messages, opened by this system prompt unless they have their own."""
    if not (system or "").strip() or (messages and messages[0]["role"] == "system"):
        return messages
    return [{"role": "system", "content": system}, *messages]
