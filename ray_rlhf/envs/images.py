"""A prompt's images as an agent gets them, and keeping them when `reset` changes the prompt."""

import base64
import io
from contextlib import suppress
from typing import Any

import PIL.Image

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.images import Image, Images
from ray_rlhf.core.records import Messages
from ray_rlhf.text.image_marks import MARKS, mark, readable, with_marks


def for_agent(content: str | Messages, images: Images) -> Any:
    """Messages get OpenAI's content parts, and text gets `<image>` in place of each mark."""
    if isinstance(content, str):
        return readable(content)
    if not any(MARKS.search(message["content"]) for message in content):
        with suppress(InputError):  # its text also spells `<image>`, so their places are unknown
            content = with_images(content, images)
    urls = {image.key: _data_url(image) for image in images}

    def with_parts(text: str) -> Any:
        if len(pieces := MARKS.split(text)) == 1:
            return text
        return [
            {"type": "image_url", "image_url": {"url": urls[piece]}}
            if number % 2
            else {"type": "text", "text": piece}
            for number, piece in enumerate(pieces)
            if piece
        ]

    return [message | {"content": with_parts(message["content"])} for message in content]


def with_images(messages: Messages, images: Images) -> Messages:
    """Put the images where the messages say `<image>`, or else before the first user's text."""
    return with_marks(readable(messages), list(map(mark, images))) if images else messages


def _data_url(image: Image) -> str:
    """Of the file itself. It is smaller than a photo's pixels, and comes back as the same image."""
    data = image.read()
    kind = PIL.Image.open(io.BytesIO(data)).get_format_mimetype()
    kind = "image/jpeg" if kind == "image/mpo" else kind  # a phone's JPEG with a depth map
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
