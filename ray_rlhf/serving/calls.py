"""What passes between the endpoint and the backend that samples for it, whichever API was used."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from ray_rlhf.core.images import Images
from ray_rlhf.core.records import Messages

FinishReason = Literal["stop", "length", "tool_calls"]


class ApiError(Exception):
    """A refusal, with the status and the fields of OpenAI's error object."""

    def __init__(
        self, message: str, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.message, self.status, self.code, self.param = message, status, code, param


@dataclass(frozen=True)
class ModelCall:
    """A request for one completion. None stands for a parameter that the client left out."""

    model: str
    # Messages in the normal form of `text/conversation.py`; or text or ids, to be continued.
    prompt: Messages | str | tuple[int, ...]
    arguments: dict[str, Any] = field(default_factory=dict)  # for the chat template, with `tools`
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop: tuple[str, ...] = ()
    seed: tuple[int, ...] | None = None  # not negative
    logprobs: int | None = None  # with each token's, those of so many of the likeliest tokens
    stream: bool = False
    images: Images = ()  # one for each mark in the messages, in order


class TokenLogprob(NamedTuple):
    data: bytes  # UTF-8, of which a token may hold only part of a character
    logprob: float
    likeliest: tuple[tuple[bytes, float], ...] = ()
    special: bool = False  # a special token, which a completion's text leaves out


class Delta(NamedTuple):
    """The next piece of a streamed completion. It has no part of a tool call or a stop string."""

    reasoning: str
    content: str
    logprobs: list[TokenLogprob]


@dataclass(frozen=True)
class Completion:
    """The whole result. Any deltas before it add up to a prefix of each of its parts."""

    message: dict[str, Any]  # in the normal form. A continued text is its `content`, unparsed
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    logprobs: list[TokenLogprob] | None = None


# Any thread may call it, and it never blocks. A completion or an error is its last event.
Deliver = Callable[[Delta | Completion | ApiError], None]


class Backend(Protocol):
    """Its methods run in the endpoint's event loop, so they must return at once."""

    def models(self, key: str | None) -> list[str]:
        """The names that this API key may use. Raises `wrong_key()` if it may use none."""

    def submit(self, key: str | None, call: ModelCall, deliver: Deliver) -> Callable[[], None]:
        """Queue the call, or raise an `ApiError`. Returns a function that cancels it."""


def wrong_key() -> ApiError:
    return ApiError("Incorrect API key provided.", 401, "invalid_api_key")
