"""A response while it is being sampled, when it ends, and the record that it becomes."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from math import isnan
from typing import NamedTuple

from torch import Tensor

from ray_rlhf.config.specs import SamplingParams
from ray_rlhf.core.errors import RunError
from ray_rlhf.core.images import Images
from ray_rlhf.core.records import Response
from ray_rlhf.models.vision.features import FeatureCache
from ray_rlhf.models.vision.layout import ImageLayout
from ray_rlhf.rollout.uniforms import Uniforms
from ray_rlhf.text.detokenizer import Detokenizer
from ray_rlhf.text.replies import opens_reasoning

_TAG_TOKENS = 24  # the end of a prompt that may hold a tag such as `<think>`


class Likeliest(NamedTuple):
    """The model's own log-probs at one position, before temperature, top-k and top-p."""

    logprob: float  # of the token that was drawn
    ids: list[int]
    logprobs: list[float]


@dataclass(eq=False)
class Row:
    """One request to a sampler, and its response so far."""

    index: int  # in the request
    prompt: list[int]
    context: list[int]  # the tokens that its text continues; empty for a seq2seq model
    uniforms: Uniforms
    keeps_trunk: bool
    limit: int  # the decoder stops at this many tokens
    sampling: SamplingParams = field(default_factory=SamplingParams)
    adapter: int = 0  # its slot in the engine
    images: Images = ()  # of the prompt
    layout: ImageLayout | None = None  # of those, from its first prefill on
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    kept: list[int] = field(default_factory=list)  # as in `Response`
    ended: bool = False
    preemptions: int = 0
    padded: bool = False  # the padded decoder wrote some of it
    # In an episode, `ids` has the observations too, and the row keeps its pages between turns.
    multi_turn: bool = False
    turn_start: int = 0
    # The trunk's output, in pieces of [positions, width].
    trunk_part: int | None = 0  # of the backbone's; None if its adapter leaves no trunk
    prompt_trunk: tuple[Tensor, ...] = ()
    response_trunk: list[Tensor] = field(default_factory=list)
    encoded: Tensor | None = None
    # With a number, each token gets an entry in `likeliest`, which lists so many tokens.
    top_logprobs: int | None = None
    likeliest: list[Likeliest] = field(default_factory=list)

    @property
    def room(self) -> int:
        """How many more tokens it may write."""
        return 0 if self.ended else self.limit - len(self.ids)

    @property
    def steps_with_slots(self) -> int:
        """How many more steps may write to the KV cache. A next turn would read the last of
        `room`'s, so an episode's row has one to spare.
        """
        return self.room + self.multi_turn

    @property
    def longest(self) -> int:
        """The most tokens that the model may read."""
        return len(self.prompt) + self.limit - 1

    def lay_out(self, features: FeatureCache) -> None:
        """Encode its images, unless that is done."""
        if self.images and not self.layout:
            self.layout = features.layout(self.prompt, self.images, len(self.prompt))

    def begin_turn(self, observation: list[int], room: int) -> None:
        self.ids += observation
        self.turn_start, self.limit, self.ended = len(self.ids), len(self.ids) + room, False


@dataclass(frozen=True)
class StopCriteria:
    end_tokens: Collection[int]
    detokenizer: Detokenizer

    def append(self, row: Row, token: int, logprob: float, kept: int = 0) -> None:
        """Add a token to the row, and end it at an end token or a stop string."""
        if isnan(logprob):
            raise RunError("the policy's logits are not finite; lower train.learning_rate")
        row.ids.append(token)
        row.logprobs.append(logprob)
        if kept:
            row.kept.append(kept)
        row.ended = token in self.end_tokens or (
            bool(row.sampling.stop)
            and self.detokenizer.stopped(row.ids, row.turn_start, row.context, row.sampling.stop)
        )


def starts_in_reasoning(before: list[int], detokenizer: Detokenizer) -> bool:
    return opens_reasoning(detokenizer.decode(before[-_TAG_TOKENS:]))


def last_turn(row: Row, stop_criteria: StopCriteria) -> Response:
    """Its log-probs are those of all the row's turns."""
    ids, before = row.ids[row.turn_start :], row.context + row.ids[: row.turn_start]
    content = ids[:-1] if ids[-1] in stop_criteria.end_tokens else ids
    detokenizer = stop_criteria.detokenizer
    # In an episode a stop string may close a call or an action, so it stays in the text.
    stop = () if row.multi_turn else row.sampling.stop
    text, raw = detokenizer.response(content, before, stop)
    opened = starts_in_reasoning(before, detokenizer)
    with_specials = raw if raw != text else None
    response = Response(ids, row.logprobs, text, row.ended, None, with_specials, opened)
    return replace(response, fast_path=not row.padded, preemptions=row.preemptions, kept=row.kept)
