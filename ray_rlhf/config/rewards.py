"""Settings of the rewards, told apart by `type`."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from ray_rlhf.config.base import Count, Positive, Quantization, Settings, Text, Whole
from ray_rlhf.config.marks import Effect, Mark
from ray_rlhf.config.user_code import Arguments, CodePath, UserCode, import_callable
from ray_rlhf.core.errors import InputError, RewardError

# `reward/<id>` and `eval/<id>` share their prefixes with these metrics.
RESERVED_IDS = frozenset(
    {"mean", "std", "missing", "reward", "stderr", "kl", "length", "loss", "accuracy"}
    | {"accuracy_stderr", "margin", "chosen", "rejected", "failed"}
)


def _is_http(url: str) -> str:
    if not re.match(r"https?://[^/\s]|\$\{env:", url):
        raise ValueError(f"should be an http:// or https:// URL, not '{url}'")
    return url


Url = Annotated[Text, AfterValidator(_is_http), Mark.SECRET_IN_TEXT]


class BaseReward(Settings):
    type: str
    id: Annotated[Text | None, Mark.VERBATIM] = None
    """Its metrics are `reward/<id>` and `eval/<id>`. null: the type, or the function's name."""
    weight: float = 1.0
    """Its weight in the sum of the rewards."""
    eval_only: bool = False
    """Use it only in evaluations, outside the sum: a judge that training cannot game."""
    timeout: Annotated[Positive, Mark.UNRECORDED] = 300.0
    """Seconds allowed for one chunk of samples."""

    @property
    def is_bounded(self) -> bool:
        """Whether its scores are known to lie from 0 to 1."""
        return self.type in ("math", "code", "judge")

    def seconds_for(self, samples: int) -> float:
        """How long a call on so many samples may take, before it is taken to hang."""
        return self.timeout

    def default_id(self) -> str:
        return self.type


class ModelReward(BaseReward):
    type: Literal["model"] = "model"
    name: Annotated[Text, Mark.RUN]
    """A sequence classifier's hub id or folder, an adapter's folder, or a reward model's run."""
    revision: Text | None = None
    """As `model.revision`, for a reward model on the hub."""
    base_revision: Text | None = None
    """The same for the base of an adapter. null: the adapter's own, if it names one."""
    label: Annotated[Text | None, Mark.VERBATIM] = None
    """Score by this label's probability. null: by the scalar head."""
    quantization: Quantization | None = None
    """null: a run's own, and otherwise none. It does not follow `model.quantization`, which would
    change the scores."""
    trust_remote_code: Annotated[bool, Mark.UNRECORDED] = False
    """Run the model repository's own code."""
    ignore_images: bool = False
    """A reward model reads only text, so a prompt with an [image](images.md#rewards) is refused.
    true scores the text alone."""

    def check_may_ignore_images(self) -> None:
        if not self.ignore_images:
            raise InputError(
                f"the reward '{self.id}' is a model that reads only text, and would not see the "
                "prompt's image; if the text is enough to score, set its ignore_images to true"
            )

    @property
    def is_bounded(self) -> bool:
        return self.label is not None


class FunctionReward(BaseReward, UserCode):
    type: Literal["function"] = "function"
    path: CodePath
    """`file.py:name` or `package.module:name`."""
    args: Arguments = Field(default_factory=dict)
    """Keyword arguments for the function, or for a class's constructor."""

    def find(self) -> Callable[..., Any]:
        return self.function or import_callable(self.path, RewardError, f"the reward '{self.id}'")

    def default_id(self) -> str:
        name = self.path.rpartition(":")[2]
        return self.type if name in RESERVED_IDS else name


class MathReward(BaseReward):
    type: Literal["math"] = "math"
    column: Text = "answer"
    """The column that has the gold answer."""
    strict: bool = False
    """Take only a marked answer, and never the last number, as for a response that was cut off."""


class ServedReward(BaseReward):
    timeout: Positive = 300.0
    """Seconds for which the server may give no answer at all, over all
    [retries](troubleshooting.md#retries-and-outages)."""
    retries: Annotated[Whole | None, Mark.UNRECORDED] = None
    """The most retries of one request. null: until the `timeout`."""
    ignore_images: bool = False
    """true does not send the prompts' [images](images.md#rewards) to the server."""

    def seconds_for(self, samples: int) -> float:
        """Each answer renews the `timeout`, and its client gives up first, to name the cause."""
        return samples * (self.timeout + 5)


class HttpReward(ServedReward):
    type: Literal["http"] = "http"
    url: Annotated[Url, Effect.CODE]
    """The URL to post each chunk of samples to."""
    headers: Annotated[dict[str, str], Mark.CREDENTIAL, Mark.UNRECORDED] = Field(
        default_factory=dict
    )
    """Headers of each request, such as `Authorization`."""


class JudgeReward(ServedReward):
    type: Literal["judge"] = "judge"
    url: Annotated[Url, Effect.CODE]
    """The base URL of an OpenAI-compatible server, such as `http://localhost:8000/v1`."""
    model: Text
    """The judge's name on that server."""
    rubric: Annotated[Text, Mark.VERBATIM]
    """What makes a response good, in plain words."""
    max_score: Count = 10
    """The judge scores from 0 to this, and the reward is its score divided by this."""
    columns: list[Text] = Field(default_factory=list)
    """Columns to show the judge, such as a gold answer."""
    api_key: Annotated[Text | None, Mark.CREDENTIAL, Mark.VERBATIM, Mark.UNRECORDED] = None
    """Write `${env:NAME}` to take it from the driver's environment, so that no file holds it."""
    request: Annotated[dict[str, Any], Mark.SECRET_BY_NAME] = Field(
        default_factory=lambda: {"temperature": 0}
    )
    """Further fields of each request, such as `max_completion_tokens`. A `temperature` of 0 is left
    out for a model that refuses it."""
    concurrency: Annotated[Count, Mark.UNRECORDED] = 8
    """The most requests that each scorer has open at once."""


class CodeReward(BaseReward):
    type: Literal["code"] = "code"
    column: Text = "tests"
    """The column that has the tests."""
    isolated: Annotated[bool, Effect.CODE] = True
    """false runs the solution in its tests' process, where it can read and tamper with them."""
    timeout: Positive = 3600.0
    """Seconds allowed for one chunk of samples. `sandbox.seconds` limits each test."""


RewardSettings = Annotated[
    ModelReward | FunctionReward | MathReward | HttpReward | JudgeReward | CodeReward,
    Field(discriminator="type"),
]


def with_ids(rewards: list[RewardSettings]) -> list[RewardSettings]:
    """The rewards, each under an id of its own."""
    given = [reward.id for reward in rewards if reward.id]
    for name in given:
        if name in RESERVED_IDS:
            raise ValueError(f"the id '{name}' is the name of a built-in metric; choose another")
        if given.count(name) > 1:
            raise ValueError(f"two rewards have the id '{name}'")
    taken = {*given, *RESERVED_IDS}
    named = []
    for reward in rewards:
        name, number = reward.id or reward.default_id(), 1
        while not reward.id and name in taken:
            number += 1
            name = f"{reward.default_id()}_{number}"
        taken.add(name)
        named.append(reward.model_copy(update={"id": name}))
    return named
