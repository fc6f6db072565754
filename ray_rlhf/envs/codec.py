"""Between an episode's tokens and its messages. Sampled tokens are never tokenised again."""

import re
import secrets
from collections.abc import Collection
from functools import cached_property
from typing import Any

import transformers as hf

from ray_rlhf.config.data import DataSettings
from ray_rlhf.config.env import EnvSettings
from ray_rlhf.config.model import ModelSettings
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.images import Images
from ray_rlhf.core.records import Messages, Response
from ray_rlhf.core.redaction import replaced
from ray_rlhf.envs.replies import ReplyParser, result_message, stand_in, written_call
from ray_rlhf.text.chat import common_prefix
from ray_rlhf.text.image_marks import readable
from ray_rlhf.text.processor import Processor, load_processor
from ray_rlhf.text.replies import Call, Reply, Schemas, split_reasoning
from ray_rlhf.text.template import ChatTemplate

_CUT = "\n[... cut ...]\n"
_CHARACTERS_PER_TOKEN = 32  # more than this many are not even tokenised


class EpisodeCodec:
    """`parse` reads a turn of the policy's, and `observation` gives the tokens that follow it."""

    def __init__(
        self,
        env: EnvSettings | None,
        data: DataSettings,
        tokenizer: hf.PreTrainedTokenizerBase,
        end_tokens: Collection[int],
        model: ModelSettings | None = None,
    ) -> None:
        """`model` is needed only for prompts with images."""
        self.model = model
        self.tokenizer, self.template = tokenizer, ChatTemplate(tokenizer, data)
        self.parser = ReplyParser(env, data, tokenizer)
        self.end_tokens, self.detokenizer = end_tokens, self.parser.detokenizer
        self.ends = _any_of(tokenizer.convert_ids_to_tokens(list(end_tokens)))
        # Some tokens of the markup, such as Qwen's <tool_call>, are not flagged as special.
        self.reserved = {
            number: token.content
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip() and (token.special or token.content in self.template.source)
        }
        self.reserved_text = _any_of(self.reserved.values())
        self.nonce = f"Q{secrets.token_hex(8)}"  # no observation can have this

    @cached_property
    def processor(self) -> Processor | str:
        """Or else why the model takes no images, in words that a client may be shown."""
        assert self.model
        try:
            return load_processor(self.model)
        except InputError as error:
            return str(error).replace(self.model.name, "this model")

    def parse(
        self, turn: Response, before: list[int], tools: Schemas
    ) -> tuple[dict[str, Any], list[Call]]:
        """The turn as a message, and its calls. Without tools, a call is only text."""
        if tools:
            reply = self.parser.parse(turn, before, tools)
        else:
            reply = Reply(*split_reasoning(turn), [])
        return reply.message, reply.calls

    def prompt(
        self, messages: Messages, arguments: dict[str, Any], images: Images = ()
    ) -> list[int]:
        """The observations among the messages have been through `escape`."""
        if not images:
            text = self.template.render(messages, **arguments, add_generation_prompt=True)
            return self._encode(text)
        if isinstance(processor := self.processor, str):
            raise InputError(processor)
        # Only the template may write these, and not even the policy's own earlier turns.
        spelled = processor.marker, str(processor.own.image_token)
        messages, arguments = replaced([messages, arguments], {t: self.escape(t) for t in spelled})
        text = self.template.render(messages, **arguments, add_generation_prompt=True)
        return self._encode(processor.expanded(text, images))

    def observation(
        self, history: Messages, last_token: int, observed: Messages, arguments: dict[str, Any]
    ) -> list[int]:
        """What the template puts between the policy's last turn and its next one.

        `history` has the messages before that turn, which is rendered as a stand-in. So it does not
        matter how a template rewrites earlier turns.
        """
        anchor, results = f"{self.nonce}anchor", [one for one in observed if one["role"] == "tool"]
        turn = stand_in(anchor, results)
        before = self.template.render([*history, turn], **arguments)
        if results and anchor not in before:  # the template does not show calls
            turn = stand_in(anchor, [])
            before = self.template.render([*history, turn], **arguments)
        shown = [turn | {"content": self.escape(turn["content"])} for turn in readable(observed)]
        after = self.template.render(
            [*history, turn, *shown], **arguments, add_generation_prompt=True
        )
        closing, following = (text.rpartition(anchor)[2] for text in (before, after))
        if anchor not in after:
            raise InputError("the chat template leaves out the assistant's earlier turns")
        shared = common_prefix(closing, following)
        end = self.ends.search(following)
        if end and (end.start() <= len(shared) or not self.ends.search(closing)):
            ids = self._encode(following[end.start() :])
            return ids[1:] if last_token in self.end_tokens else ids
        # A finished conversation ends with another token than an earlier turn does.
        ids = self._encode(following[len(shared) if results else 0 :])
        return ids[1:] if last_token in self.end_tokens and ids[0] in self.reserved else ids

    def history(self, observed: Messages) -> Messages:
        """A finished exchange for `observation`, with its shape and none of its text."""
        results = [message for message in observed if message["role"] == "tool"]
        return [stand_in(".", results), *(message | {"content": "."} for message in observed)]

    def cut(self, text: str, limit: int) -> str:
        """The text's start and end, in about `limit` tokens."""
        most = limit * _CHARACTERS_PER_TOKEN
        ends = text[:most] + text[most:][-most:]
        ids = self._encode(self.escape(ends))
        if len(ids) <= limit and len(ends) == len(text):
            return text
        half = max((min(limit, len(ids)) - len(self._encode(_CUT))) // 2, 1)
        start, end = (
            self.detokenizer.decode(part).strip("\ufffd") for part in (ids[:half], ids[-half:])
        )
        return start + _CUT + end

    def escape(self, text: str) -> str:
        """Replace any special token's text, so that it will be tokenised as plain text."""
        return self.reserved_text.sub(lambda match: f"{self.nonce}{match[0].encode().hex()}Q", text)

    def check(self, tools: Schemas) -> None:
        """Raise if the template hides the results, or has calls in a form that we cannot read."""
        name = tools[0]["function"]["name"] if tools else ""
        arguments = {"tools": tools} if tools else {}
        asked = [{"role": "user", "content": "?"}]
        observed = result_message(name, "4711", 0) if tools else {"role": "user", "content": "4711"}
        ids = self.observation(asked, -1, [observed], arguments)
        if "4711" not in self.detokenizer.decode(ids):
            raise InputError(
                f"the chat template leaves out messages of the role '{observed['role']}', so the "
                "model would not see its observations; set model.chat_template"
            )
        if not tools:
            return
        prompt, written = written_call(self.template, name, self.nonce, **arguments)
        if self.nonce in written:
            end = self.ends.search(written, written.index(self.nonce))
            text = written[: end.start()] if end else written.rstrip()
            turn = Response(self._encode(text + (end[0] if end else "")), [], text, True)
            calls = self.parse(turn, self._encode(prompt), tools)[1]
            if [call[:2] for call in calls] != [(name, {"text": self.nonce})]:
                raise InputError(
                    f"cannot parse a tool call as the chat template writes it "
                    f"({text.replace(self.nonce, '...')!r:.160}); set env.response_template"
                )

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for number, part in enumerate(re.split(f"{self.nonce}([0-9a-f]+)Q", text)):
            ids += self._plain(bytes.fromhex(part).decode()) if number % 2 else self._bare(part)
        return ids

    def _plain(self, token: str) -> list[int]:
        """A special token's text, cut into pieces that are no special tokens."""
        if len(token) == 1:
            return [one for one in self._bare(token) if one not in self.reserved]
        rest = self._bare(token[1:])
        usable = self.reserved.keys().isdisjoint(rest)
        return self._plain(token[0]) + (rest if usable else self._plain(token[1:]))

    def _bare(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
