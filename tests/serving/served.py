"""Driving the backend of `serve` without HTTP."""

from ray_rlhf.commands.served_models import load_served
from ray_rlhf.commands.served_sources import open_sources
from ray_rlhf.rollout.served.backend import ServedBackend
from ray_rlhf.serving.calls import Delta


def load(*given, overrides=(), key=None):
    """It samples only while its `step` is called."""
    with open_sources([*map(str, given)], list(overrides)) as sources:
        backend = ServedBackend(list(sources), key)
        backend.load(*load_served(sources))
    return backend


def submit(backend, call):
    """The list that gets the call's events, and the function that cancels it."""
    events = []
    return events, backend.submit(None, call, events.append)


def finish(backend, *events):
    """The last event of each call."""
    while not all(own and not isinstance(own[-1], Delta) for own in events):
        backend.step()
    return [own[-1] for own in events]


def answers(backend, *calls):
    """All the calls are submitted before the first step."""
    return finish(backend, *(submit(backend, call)[0] for call in calls))


def texts(backend, *calls):
    return [answer.message["content"] for answer in answers(backend, *calls)]
