"""The records that pass between the roles."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

Messages = list[dict[str, Any]]
Metrics = dict[str, float]
Span = tuple[int, int]  # from, and up to
# What the driver wants after a step: another; a checkpoint and an end; or the result as it is now.
Order = Literal["go", "pause", "finish"]


@dataclass(frozen=True)
class Prompt:
    content: str | Messages  # the user's own, without a chat template's markup
    ids: list[int]
    columns: dict[str, Any] = field(default_factory=dict)
    continued: bool = True  # the response carries this text on, as opposed to answering it

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(message["content"] for message in self.content)


@dataclass(frozen=True)
class Weights:
    """The policy's trainable tensors, as safetensors, after `version` steps."""

    version: int
    payload: bytes


@dataclass(frozen=True)
class Request:
    """One sampler's share of a step. Its result depends on nothing but itself and the weights."""

    prompts: list[list[int]]
    seeds: list[tuple[int, ...]]  # one for each prompt
    temperature: float
    cache_bytes: int  # how much of the trunk's output may travel back with the responses


@dataclass(frozen=True)
class TrunkOutput:
    """What the frozen part of the model computed for one sample, without padding."""

    # After the last trunk block, each [positions, width]. `prompt` is all but the prompt's last
    # position, in pieces; samples with a common prefix hold the very same tensors for it.
    prompt: tuple[Tensor, ...]
    response: Tensor | None
    encoded: Tensor | None  # [prompt length, width], from a seq2seq model's encoder

    def between(self, start: int, end: int) -> list[Tensor]:
        """The pieces that hold these positions."""
        assert self.response is not None
        found, at = [], 0
        for piece in (*self.prompt, self.response):
            found.append(piece[max(start - at, 0) : max(end - at, 0)])
            at += len(piece)
        return found


@dataclass(frozen=True)
class Response:
    ids: list[int]
    logprobs: list[float]  # the sampler's, at its temperature
    text: str
    ended: bool  # by an end token or a stop string, as opposed to the length limit
    trunk: TrunkOutput | None = None

    def with_trunk(self, trunk: TrunkOutput | None) -> Response:
        return replace(self, trunk=trunk)


@dataclass(frozen=True)
class Finished:
    """Responses that a sampler has finished, and the decode steps taken since its last report."""

    responses: dict[int, Response]  # by their index in the request
    decode_steps: int


@dataclass(frozen=True)
class Tokens:
    """One sequence as the learner reads it. An encoder reads what comes before the first span."""

    ids: list[int]
    spans: list[Span]  # where the loss falls
    trunk: TrunkOutput | None = None

    @property
    def scored(self) -> list[int]:
        return [token for start, end in self.spans for token in self.ids[start:end]]


@dataclass(frozen=True)
class Sample:
    prompt: Prompt
    response: Response

    @property
    def tokens(self) -> Tokens:
        ids = self.prompt.ids + self.response.ids
        return Tokens(ids, [(len(self.prompt.ids), len(ids))], self.response.trunk)

    def with_trunk(self, trunk: TrunkOutput | None) -> Sample:
        return Sample(self.prompt, self.response.with_trunk(trunk))


@dataclass(frozen=True)
class Lesson:
    """A row of offline data."""

    number: int  # tells it from the run's other lessons, held-out ones included
    sequences: list[Tokens]  # one, or a chosen and a rejected one
    reward: float | None = None


class QValues(NamedTuple):
    """What ILQL's heads say of each response token."""

    q: Tensor  # [2, tokens]
    q_logprobs: Tensor  # [2, tokens], with Q over the vocabulary taken as logits
    target: Tensor  # [tokens], the smaller of the target Qs
    value: Tensor  # [tokens], of the state in which the token was written


@dataclass(frozen=True)
class Scores:
    """One chunk's scores. None means that a reward does not apply to that sample."""

    total: list[float | None]
    by_reward: dict[str, list[float | None]]
    measures: dict[str, list[float]]  # what the rewards logged beside their scores


@dataclass(frozen=True)
class Example:
    """A scored sample, as people read it."""

    prompt: str
    response: str
    prompt_ids: list[int]
    response_ids: list[int]
    logprob: float
    reward: float | None


@dataclass(frozen=True)
class StepResult:
    step: int  # 0 is the evaluation before training
    metrics: Metrics
    examples: list[Example]
    eval_examples: list[Example]


@dataclass(frozen=True)
class Snapshot:
    """The learner after a step, unsharded: all that is needed to go on from there."""

    step: int
    tensors: bytes  # safetensors
    counters: dict[str, Any]


@dataclass(frozen=True)
class Result:
    """The trained adapter or model: its files, by name."""

    files: dict[str, bytes]


@dataclass(frozen=True)
class Notice:
    """A worker's message for the user. A run shows each text once."""

    text: str


class Reading(NamedTuple):
    """A trial's metric after a step. None: not finite, or not measured."""

    step: int
    value: float | None
    stderr: float | None
    kl: float | None


@dataclass
class Trial:
    """One point of a sweep, and how it has fared."""

    number: int  # from 1
    values: dict[str, Any]  # by the dotted names of the sweep's space
    status: Literal["running", "finished", "stopped", "failed"] = "running"
    readings: list[Reading] = field(default_factory=list)
    stop_at: int | None = None  # the step at which the scheduler ended it
    steps: int = 0
    trainable: int | None = None
    seconds: float = 0.0  # in its steps
    cause: str = ""  # of its failure

    @property
    def name(self) -> str:
        return f"{self.number:03d}"

    @property
    def last(self) -> Reading:
        return self.readings[-1] if self.readings else Reading(0, None, None, None)


News = StepResult | Snapshot | Result | Notice  # what the loop has for the driver
