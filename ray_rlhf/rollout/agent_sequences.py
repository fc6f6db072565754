"""An agent's calls as sequences of tokens: which call continues which, and what is trained.

A call that extends an earlier one and its reply goes on from the ids that were sampled. Any other
is rendered afresh, and so is one that adds an image. Calls are compared by their messages, as a
parsed reply has lost its tokens. An image's mark in a message has the hash of its file.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, NamedTuple

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.images import Images
from ray_rlhf.core.records import Messages, SampledSequence, Span
from ray_rlhf.rollout.rows import Row, StopCriteria, last_turn
from ray_rlhf.serving.calls import ApiError, Completion, ModelCall
from ray_rlhf.serving.codec import CallCodec, too_long
from ray_rlhf.text.conversation import REASONING_KEYS
from ray_rlhf.text.image_marks import readable


@dataclass(eq=False)
class _Sequence:
    row: Row
    spans: list[Span] = field(default_factory=list)
    messages: Messages = field(default_factory=list)  # of its last call, with the reply


class _Exchange(NamedTuple):
    """An answered call that a later one may extend."""

    compared: list[Any]  # its messages and its reply
    arguments: dict[str, Any]
    sequence: _Sequence
    end: int  # of its reply, in the row's ids


class OpenTurn(NamedTuple):
    call: ModelCall
    sequence: _Sequence
    row: Row
    before: Row  # a copy of the row as the call found it


class AgentSequences:
    """One episode's. `new_row` makes a row from a prompt, its images and the sequence's number."""

    def __init__(
        self,
        codec: CallCodec,
        stop_criteria: StopCriteria,
        new_row: Callable[[list[int], Images, int], Row],
        turn_tokens: int,
        limit: int,
    ) -> None:
        self.codec, self.stop_criteria, self.new_row = codec, stop_criteria, new_row
        self.turn_tokens, self.limit = turn_tokens, limit
        self.answered: list[_Sequence] = []  # in the order of their last replies
        self.transcript: Messages = []  # each reply, and what the agent added after the one before
        self._exchanges: list[_Exchange] = []
        self._started = 0
        self._run_stop: tuple[str, ...] = ()

    def begin(self, call: ModelCall) -> OpenTurn:
        """Its row is ready to decode. Raises an `ApiError` if the call cannot be answered."""
        sequence, appended = self._extended(call)
        if not sequence:
            prompt = appended or self.codec.prompt(call, self.limit, "env.max_tokens")
            sequence, appended = _Sequence(self.new_row(prompt, call.images, self._started)), []
            self._started, self._run_stop = self._started + 1, sequence.row.sampling.stop
        row = sequence.row
        before = replace(row, ids=row.ids[:], logprobs=row.logprobs[:], kept=row.kept[:])
        room = self.limit - len(row.prompt) - len(row.ids) - len(appended)
        row.begin_turn(appended, min(room, self.turn_tokens, call.max_tokens or room))
        row.sampling = replace(row.sampling, stop=(*self._run_stop, *call.stop))
        return OpenTurn(call, sequence, row, before)

    def end(self, turn: OpenTurn) -> Completion:
        call, sequence, row, _ = turn
        # The run's own stop strings stay in the text, as they may close a tool call.
        as_asked = replace(row, multi_turn=False, sampling=replace(row.sampling, stop=call.stop))
        written = last_turn(as_asked, self.stop_criteria)
        written = replace(written, logprobs=row.logprobs[-len(written.ids) :])
        completion = self.codec.completion(call, row.prompt + row.ids[: row.turn_start], written)
        asked = self._messages(call)
        sequence.spans.append((row.turn_start, len(row.ids)))
        sequence.messages = [*asked, completion.message]
        added = readable(_added(asked)) if self.transcript else []
        self.transcript += [*added, completion.message]
        self.answered = [*(other for other in self.answered if other is not sequence), sequence]
        # The agent never sees its stop string, so in use no later prompt would have it.
        is_cut = written.raw_text != last_turn(row, self.stop_criteria).raw_text
        if isinstance(call.prompt, list) and not is_cut:
            compared = list(map(_compared, sequence.messages))
            self._exchanges.append(_Exchange(compared, call.arguments, sequence, len(row.ids)))
        return completion

    def drop(self, turn: OpenTurn) -> None:
        """Forget a turn that the agent did not wait for. Its row may still be written to."""
        turn.sequence.row = replace(turn.before, keeps_trunk=False, response_trunk=[])

    def records(self) -> list[SampledSequence]:
        return [
            SampledSequence(
                row.prompt,
                row.ids,
                sequence.spans,
                row.logprobs,
                readable(sequence.messages),
                row.kept,
                row.images,
            )
            for sequence in self.answered
            if (row := sequence.row)
        ]

    def _extended(self, call: ModelCall) -> tuple[_Sequence | None, list[int]]:
        """The sequence that the call continues, and the tokens to append to it.

        If that sequence has moved on, the call branches off: it gets no sequence, and a prompt that
        starts with the sampled ids. If it extends none, it gets neither.
        """
        if not isinstance(call.prompt, list):
            return None, []
        messages = self._messages(call)
        roles = [message["role"] for message in messages]
        known = len(roles) - roles[::-1].index("assistant") if "assistant" in roles else 0
        compared = list(map(_compared, messages[:known]))
        matches = [
            exchange
            for exchange in self._exchanges
            if (exchange.compared, exchange.arguments) == (compared, call.arguments)
            and exchange.sequence.row.images == call.images
        ]
        if not matches or known == len(messages):
            return None, []
        exchange = max(reversed(matches), key=_is_tip)
        ids = exchange.sequence.row.prompt + exchange.sequence.row.ids[: exchange.end]
        with suppress(InputError):  # rendered afresh, the messages get the template's own error
            appended = self.codec.codec.observation(
                messages[: known - 1], ids[-1], messages[known:], call.arguments
            )
            if len(ids) + len(appended) >= self.limit:
                raise too_long(self.limit, len(ids) + len(appended), "env.max_tokens")
            return (exchange.sequence, appended) if _is_tip(exchange) else (None, ids + appended)
        return None, []

    def _messages(self, call: ModelCall) -> Messages:
        if isinstance(call.prompt, list):
            return self.codec.messages(call)
        decode = self.stop_criteria.detokenizer.decode
        text = call.prompt if isinstance(call.prompt, str) else decode(list(call.prompt))
        return [{"role": "user", "content": text}]


def check_supported(call: ModelCall) -> None:
    if call.logprobs:
        raise ApiError(
            "In training, a reply has only its own tokens' log-probs.", param="top_logprobs"
        )


def _is_tip(exchange: _Exchange) -> bool:
    row = exchange.sequence.row
    return len(row.ids) == exchange.end and not row.room


def _added(messages: Messages) -> Messages:
    """Those after the last reply."""
    new = takewhile(lambda message: message["role"] != "assistant", reversed(messages))
    return [message for message in new if message["role"] != "system"][::-1]


def _compared(message: dict[str, Any]) -> tuple[Any, ...]:
    """Clients strip a reply, and give its calls ids. One that drops reasoning has changed it."""
    if message["role"] != "assistant":
        return message["role"], message["content"], message.get("name")
    reasoning = "".join(str(message.get(key) or "") for key in REASONING_KEYS)
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [(function["name"], function["arguments"]) for function in functions]
    return "assistant", message["content"].strip(), reasoning.strip(), calls
