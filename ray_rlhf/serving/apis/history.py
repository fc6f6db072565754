"""The conversations that `previous_response_id` can continue."""

import json
import threading
from collections import Counter, OrderedDict

from ray_rlhf.core.images import Image, Images
from ray_rlhf.core.records import Messages
from ray_rlhf.serving.calls import ApiError

MOST_RESPONSES = 4096
MOST_BYTES = 64_000_000  # of text
MOST_IMAGE_BYTES = 512_000_000


class History:
    """A key finds only its own responses. The least recently used are forgotten first.

    The bounds are on all keys together, since training makes a new key for every episode.
    """

    def __init__(self) -> None:
        self._stored: OrderedDict[tuple[str | None, str], tuple[str, Images]] = OrderedDict()
        self._images: dict[Image, Image] = {}  # the one copy that is kept of each
        self._uses = Counter[Image]()
        self._bytes = self._image_bytes = 0
        self._lock = threading.Lock()  # a request with images is read on another thread

    def add(
        self, key: str | None, response_id: str, messages: Messages, images: Images = ()
    ) -> None:
        text = json.dumps(messages)
        with self._lock:
            self._stored[key, response_id] = text, tuple(map(self._keep, images))
            self._bytes += len(text)
            while (
                len(self._stored) > MOST_RESPONSES
                or self._bytes > MOST_BYTES
                or self._image_bytes > MOST_IMAGE_BYTES
            ):
                self._forget_oldest()

    def conversation(self, key: str | None, response_id: str) -> tuple[Messages, Images]:
        with self._lock:
            if (key, response_id) not in self._stored:
                raise ApiError(
                    f"Previous response with id {response_id!r:.100} not found. Only recent "
                    "responses are kept; send the whole conversation as 'input'.",
                    code="previous_response_not_found",
                    param="previous_response_id",
                )
            self._stored.move_to_end((key, response_id))
            text, images = self._stored[key, response_id]
        return json.loads(text), images

    def _keep(self, image: Image) -> Image:
        if image not in self._images:
            self._image_bytes += len(image.read())
        self._uses[image] += 1
        return self._images.setdefault(image, image)

    def _forget_oldest(self) -> None:
        text, images = self._stored.popitem(last=False)[1]
        self._bytes -= len(text)
        for image in images:
            self._uses[image] -= 1
            if not self._uses[image]:
                del self._uses[image], self._images[image]
                self._image_bytes -= len(image.read())
