"""The records that pass between the roles."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from ray_rlhf.core.images import Images

Messages = list[dict[str, Any]]
Metrics = dict[str, float]
# For a metric, its value on each held-out prompt or row; None where it has none.
EvalScores = dict[str, list[float | None]]
Span = tuple[int, int]  # start, and end (exclusive)


class Chat(NamedTuple):
    """What a prompt's ids were rendered from. An episode goes on from there."""

    messages: Messages
    arguments: dict[str, Any]  # for the chat template, with the tools' schemas


@dataclass(frozen=True)
class Prompt:
    content: str | Messages  # the user's own, without a chat template's markup
    ids: list[int]
    columns: dict[str, Any] = field(default_factory=dict)
    continued: bool = True  # whether the response continues this text, or answers it
    chat: Chat | None = None  # only in a run that has episodes
    images: Images = ()  # `ids` has the placeholder tokens that the processor gives each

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


class Trials(NamedTuple):
    """Stands for a version of the weights: the latest of each of these trials of a batch."""

    numbers: tuple[int, ...]  # by slot
    slots: int  # the most that the batch has at once


class TrialAdapter(NamedTuple):
    payload: bytes  # as in `Weights`
    scale: float
    depth: int  # its `num_layers_unfrozen`


@dataclass(frozen=True)
class TrialWeights:
    """What a sampler gets in place of `Weights`, to sample for several trials at once."""

    adapters: list[TrialAdapter]  # by slot
    slots: int


class Task(NamedTuple):
    """What one episode starts from."""

    prompt: Prompt
    seed: tuple[int, ...]
    group_seed: tuple[int, ...]  # for `reset`, so that a group's episodes get the same problem


@dataclass(frozen=True)
class Request:
    """One sampler's share of a step. Its responses depend only on this and the weights."""

    prompts: list[list[int]]
    seeds: list[tuple[int, ...]]  # one for each prompt
    temperature: float
    cache_bytes: int  # the most trunk output to send back with the responses
    tasks: list[Task] | None = None  # one for each prompt, if the responses are episodes
    max_new_tokens: int | None = None  # of a response or a turn, in place of the run's limit
    images: list[Images] | None = None  # one entry for each prompt, if any has an image
    # With `TrialWeights`: each prompt's slot, and its own temperature.
    trials: list[tuple[int, float]] | None = None

    def images_of(self, index: int) -> Images:
        return self.images[index] if self.images else ()


class DecoderForm(NamedTuple):
    """How a model shows any image to its decoder."""

    placeholder: int
    masks: tuple[str, ...]  # the decoder's arguments that are true at the placeholders
    types: tuple[str, ...]  # the model's own such arguments, from which it builds its masks
    # The layers where an image's tokens see its later ones: those with a window (True), or without.
    sees_ahead: frozenset[bool]


@dataclass(frozen=True, eq=False)
class EncodedImage:
    """What a model's decoder is given for one image, at its placeholder tokens."""

    key: str  # the image's
    features: Tensor  # [placeholders, width], in place of their embeddings
    extras: dict[str, list[Tensor]]  # more arguments of the decoder, each [placeholders, width]
    # [axes, placeholders + 1]: how far each one's position is from where plain text would be, and
    # then how far that shifts all later tokens. None if the model counts positions as for text.
    offsets: Tensor | None
    form: DecoderForm

    @property
    def nbytes(self) -> int:
        extras = (tensor for tensors in self.extras.values() for tensor in tensors)
        return sum(tensor.nbytes for tensor in (self.features, *extras))


@dataclass(frozen=True)
class TrunkOutput:
    """What the frozen part of the model computed for one sample, without padding."""

    # Hidden states after the last trunk block, each [positions, width]. `prompt` covers all but the
    # prompt's last position, in pieces. Samples that share a prefix share its tensors.
    prompt: tuple[Tensor, ...]
    response: Tensor | None
    encoded: Tensor | None  # [prompt length, width], from a seq2seq model's encoder
    images: tuple[EncodedImage, ...] = ()  # from the vision tower

    def between(self, start: int, end: int) -> list[Tensor]:
        """The pieces that hold these positions."""
        assert self.response is not None
        found, at = [], 0
        for piece in (*self.prompt, self.response):
            found.append(piece[max(start - at, 0) : max(end - at, 0)])
            at += len(piece)
        return found


class TrunkRef(NamedTuple):
    """Where a worker has left a sample's trunk output, so that it need not pass the driver."""

    holder: Any  # a `Held`, or a Ray object ref of a list
    position: int


@dataclass(frozen=True)
class Held:
    """A list that the learner's ranks keep for as long as the driver keeps this."""

    key: int


class Failure(NamedTuple):
    """Why an episode failed."""

    message: str  # with the user's traceback
    timed_out: bool
    fatal: bool  # it ends the run

    @property
    def cause(self) -> str:
        return self.message.partition("\n")[0].rstrip(":")


class SampledSequence(NamedTuple):
    """A context that the policy saw, with the turns that it wrote there."""

    prompt_ids: list[int]
    response_ids: list[int]  # all that follows the prompt, with the observations
    spans: list[Span]  # the policy's turns, in `response_ids`
    logprobs: list[float]  # the sampler's, for the tokens of those turns
    messages: Messages  # from the first on
    kept: list[int]  # as in `Response`
    images: Images = ()  # of the prompt

    @property
    def tokens(self) -> Tokens:
        before = len(self.prompt_ids)
        spans = [(before + start, before + end) for start, end in self.spans]
        return Tokens(self.prompt_ids + self.response_ids, spans, None, self.kept, self.images)


@dataclass
class Episode:
    """What a multi-turn response has beside its tokens.

    An agent's episode may have several sequences. The sample's own ids are those of the last.
    """

    prompt_ids: list[int]  # the prompt as `reset` left it
    prompt: str | Messages
    spans: list[Span] = field(default_factory=list)  # the policy's turns, in the response's ids
    messages: Messages = field(default_factory=list)  # all that follows the prompt
    reward: float | None = None  # the environment's own
    state: dict[str, Any] | None = None  # the environment's attributes at the end
    tool_calls: int = 0
    errors: int = 0
    truncated: bool = False
    failure: Failure | None = None
    # Only of an agent:
    sequences: list[SampledSequence] = field(default_factory=list)
    answer: str | None = None  # the text that it returned
    interrupted: bool = False  # it raised at our limit on turns or tokens, so it returned nothing


@dataclass(frozen=True)
class Response:
    ids: list[int]  # all that follows the prompt, with an episode's observations
    logprobs: list[float]  # of all the policy's own tokens, in the distribution drawn from
    text: str  # of an episode's last turn
    ended: bool  # true after an end token or a stop string; false if cut off
    trunk: TrunkOutput | None = None
    with_specials: str | None = None  # `text` with its special tokens, if it has any
    starts_in_reasoning: bool = False  # the prompt ends with an open `<think>` tag
    episode: Episode | None = None
    fast_path: bool = True  # it was sampled by continuous batching, and not in a padded chunk
    preemptions: int = 0  # how often it gave up its pages of the KV cache
    # Under top-k or top-p, how many tokens each of the policy's was drawn from. vLLM does not say.
    kept: list[int] = field(default_factory=list)
    trunk_ref: TrunkRef | None = None  # in the driver, this stands for `trunk`

    @property
    def spans(self) -> list[Span]:
        """The policy's turns within `ids`."""
        return self.episode.spans if self.episode else [(0, len(self.ids))]

    @property
    def earlier(self) -> list[SampledSequence]:
        """An agent's sequences before this one."""
        return self.episode.sequences[:-1] if self.episode else []

    @property
    def turn_lengths(self) -> list[int]:
        spans = [span for sequence in self.earlier for span in sequence.spans] + self.spans
        return [end - start for start, end in spans]

    @property
    def length(self) -> int:
        """How many tokens the policy wrote."""
        return sum(self.turn_lengths)

    @property
    def failed(self) -> bool:
        return bool(self.episode and self.episode.failure)

    @property
    def raw_text(self) -> str:
        return self.with_specials or self.text

    def with_trunk(self, trunk: TrunkOutput | None) -> Response:
        return replace(self, trunk=trunk, trunk_ref=None)


@dataclass(frozen=True)
class Finished:
    """Responses that a sampler has finished, and the decode steps taken since its last report."""

    responses: dict[int, Response]  # by their index in the request
    decode_steps: int

    def without_trunks(self) -> Finished:
        responses = {index: each.with_trunk(None) for index, each in self.responses.items()}
        return Finished(responses, self.decode_steps)

    def with_trunks_in(self, holder: Any, first: int = 0) -> Finished:
        """The responses' trunk outputs are in the holder's list, from position `first` on."""
        responses = {
            index: replace(response, trunk_ref=TrunkRef(holder, position))
            for position, (index, response) in enumerate(self.responses.items(), first)
        }
        return Finished(responses, self.decode_steps)


@dataclass(frozen=True)
class Tokens:
    """One sequence for the learner. In a seq2seq model, the encoder gets the ids before `spans`."""

    ids: list[int]
    spans: list[Span]  # the tokens that are in the loss
    trunk: TrunkOutput | None = None
    kept: list[int] = field(default_factory=list)  # as in `Response`
    images: Images = ()  # whose placeholders are in `ids`, outside `spans`

    @property
    def prompt(self) -> tuple[int, ...]:
        return tuple(self.ids[: self.spans[0][0]])

    @property
    def scored(self) -> list[int]:
        return [token for start, end in self.spans for token in self.ids[start:end]]

    @property
    def mask(self) -> list[int]:
        mask = [0] * len(self.ids)
        for start, end in self.spans:
            mask[start:end] = [1] * (end - start)
        return mask


@dataclass(frozen=True)
class Sample:
    prompt: Prompt
    response: Response

    @property
    def tokens(self) -> Tokens:
        ids, before = self.prompt.ids + self.response.ids, len(self.prompt.ids)
        spans = [(before + start, before + end) for start, end in self.response.spans]
        episode = self.response.episode  # an agent's last call need not have its row's images
        images = (
            episode.sequences[-1].images if episode and episode.sequences else self.prompt.images
        )
        return Tokens(ids, spans, self.response.trunk, self.response.kept, images)

    @property
    def sequences(self) -> list[Tokens]:
        """All that is trained, in the order of the response's log-probs. The last is `tokens`."""
        return [*(sequence.tokens for sequence in self.response.earlier), self.tokens]

    def with_trunk(self, trunk: TrunkOutput | None) -> Sample:
        return Sample(self.prompt, self.response.with_trunk(trunk))


@dataclass(frozen=True)
class TrainingExample:
    """One row of an offline algorithm's data, tokenised."""

    number: int  # unique in the run; negative for a held-out example
    sequences: list[Tokens]  # one, or a chosen and a rejected one
    reward: float | None = None  # a row's score, or its label as 1 or 0


class Weighted(NamedTuple):
    """A part of a step that is made by hand. Its loss is minus its weighted log-probs' sum."""

    samples: list[Sample]
    weights: list[list[float]]  # for each of the policy's tokens in each sample
    temperature: float
    as_sampled: bool  # whether the log-probs are renormalised over what top-k and top-p kept
    loss: float | None = None  # the value to report, if the weights are another loss's gradient

    def divided_by(self, divisor: float) -> Weighted:
        return self._replace(weights=[[weight / divisor for weight in row] for row in self.weights])


class QValues(NamedTuple):
    """The outputs of ILQL's heads for each response token."""

    q: Tensor  # [2, tokens]
    q_logprobs: Tensor  # [2, tokens], with Q over the vocabulary taken as logits
    target: Tensor  # [tokens], the smaller of the target Qs
    value: Tensor  # [tokens], of the state in which the token was written


class Outputs(NamedTuple):
    """The model's outputs, with one entry for each scored token of some sequences, in order."""

    logprobs: Tensor  # [tokens]
    values: Tensor  # [tokens]; zeros without a critic
    q: QValues | None = None
    entropy: Tensor | None = None  # [tokens], of the whole distribution; only if it was asked for
    # [tokens]. If `logprobs` are renormalised over top-k or top-p's tokens, the log of their mass.
    log_mass: Tensor | None = None


@dataclass(frozen=True)
class Failed:
    """A reward's outcome for a sample that it could not score, in a way that a policy can cause."""

    cause: str  # the same for all such samples, as in "the program did not end"


Outcome = float | Failed | None  # None: the reward does not apply to the sample


@dataclass(frozen=True)
class Scores:
    """Some samples' scores. None means "does not apply", and a failure has the worst score."""

    total: list[float | None]
    by_reward: dict[str, list[float | None]]
    measures: dict[str, list[float]]  # what the rewards logged beside their scores
    teacher: list[list[float]] = field(default_factory=list)  # each response token's log-prob
    failures: list[str | None] = field(default_factory=list)  # why a training reward failed
    outcomes: dict[str, list[Outcome]] = field(default_factory=dict)  # as the rewards gave them

    def differ(self, rows: slice) -> bool:
        """Whether these samples have two different ranks. All failures rank alike."""
        pairs = zip(self.total[rows], self.failures[rows], strict=True)
        return len({"failed" if failure else total for total, failure in pairs} - {None}) > 1


@dataclass(frozen=True)
class LoggedSample:
    """A scored sample, as a line of samples.jsonl stores it."""

    prompt: str
    response: str
    prompt_ids: list[int]
    response_ids: list[int]
    logprob: float
    reward: float | None
    rewards: dict[str, float | None] = field(default_factory=dict)  # by id
    gold: str | None = None  # the row's gold answer
    failure: str | None = None  # why its episode or a reward failed
    images: list[str] | None = None  # thumbnails of the prompt's first few, as data URLs
    columns: dict[str, Any] | None = None  # the row's other columns
    # Only of a held-out row:
    eval_set: str | None = None  # its name in `data.eval_sets`
    row: int | None = None  # its position among the set's evaluated rows, from 0
    loss: float | None = None  # where there is no reward
    worst: int | None = None  # its place among the set's worst rows, from 1, if it is logged as one
    # Only of an episode:
    messages: Messages | None = None  # from the prompt on
    response_mask: list[int] | None = None  # 1 at the tokens that the policy wrote
    # An agent's, each with its `messages`, `prompt_ids`, `response_ids` and `response_mask`.
    sequences: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class StepResult:
    step: int  # 0 is the evaluation before training
    metrics: Metrics
    samples: list[LoggedSample]
    eval_samples: list[LoggedSample]
    eval_scores: EvalScores = field(default_factory=dict)


def is_evaluated(metrics: Metrics) -> bool:
    return any(name.startswith("eval/") for name in metrics)


@dataclass(frozen=True)
class Snapshot:
    """The learner after a step, unsharded: all that is needed to go on from there."""

    step: int
    tensors: Path  # a safetensors file
    counters: dict[str, Any]
    without_reference: bool = False  # the reference's log-probs in it no longer hold


@dataclass(frozen=True)
class FilePiece:
    """The next bytes of one file of a checkpoint or a result. Each event stays small."""

    name: str
    data: bytes


@dataclass(frozen=True)
class CheckpointCounters:
    """A checkpoint's step and counters. They follow the pieces of `CHECKPOINT_TENSORS`."""

    step: int
    counters: dict[str, Any]


@dataclass(frozen=True)
class BestStep:
    """The step with the best evaluation so far, and the metric's value there."""

    step: int
    metric: str
    value: float


CHECKPOINT_TENSORS = "tensors.safetensors"
PIECE_BYTES = 2**25  # the most in a `FilePiece`
