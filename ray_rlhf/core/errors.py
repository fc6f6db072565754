"""Errors that are shown as one message, without a traceback."""

FLOAT16_ADVICE = (
    "float16 holds values only up to 65,504, so set model.dtype=float32, or bfloat16 where the "
    "hardware has it"
)


class RunError(Exception):
    """A run cannot go on, and the message says why."""


class InputError(RunError):
    """The settings, the data or the resources are wrong."""


class ClusterBusy(InputError):
    """The cluster had no room in time."""


class RewardError(RunError):
    """A reward raised, hung, or returned something other than scores."""


class EpisodeError(RunError):
    """An environment cannot be reset, or most of a batch's episodes failed."""


class WorkerLost(RunError):
    """A worker or a node died. The run may go on from its last checkpoint."""


class OutOfMemory(WorkerLost):
    """The learner ran out of GPU memory. The run may go on with settings that need less."""


class NeighbourFailed(WorkerLost):
    """Another trial of the batch took the workers down. That is not held against this one."""

    def __init__(self) -> None:
        super().__init__("the workers that it shares with other trials have to start again")


def first_line(error: BaseException) -> str:
    """The first line of a library's error, to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class Dropped(InputError):
    """A row cannot be used, and the message is the reason under which it is counted.

    `advice` says how to keep such rows, if a setting can.
    """

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.advice = advice
