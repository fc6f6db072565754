"""The conversations that `previous_response_id` can continue."""

import json
from collections import OrderedDict

from ray_rlhf.core.records import Messages
from ray_rlhf.serving.calls import ApiError

MOST_RESPONSES = 4096
MOST_BYTES = 64_000_000


class History:
    """A key finds only its own responses. The least recently used are forgotten first.

    The bounds are on all keys together, since training makes a new key for every episode.
    """

    def __init__(self) -> None:
        self._stored: OrderedDict[tuple[str | None, str], str] = OrderedDict()
        self._bytes = 0

    def add(self, key: str | None, response_id: str, messages: Messages) -> None:
        text = self._stored[key, response_id] = json.dumps(messages)
        self._bytes += len(text)
        while len(self._stored) > MOST_RESPONSES or self._bytes > MOST_BYTES:
            self._bytes -= len(self._stored.popitem(last=False)[1])

    def messages(self, key: str | None, response_id: str) -> Messages:
        if (key, response_id) not in self._stored:
            raise ApiError(
                f"Previous response with id {response_id!r:.100} not found. Only recent responses "
                "are kept; send the whole conversation as 'input'.",
                code="previous_response_not_found",
                param="previous_response_id",
            )
        self._stored.move_to_end((key, response_id))
        return json.loads(self._stored[key, response_id])
