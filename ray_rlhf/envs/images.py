"""A prompt's images as an agent gets them, and keeping them when `reset` changes the prompt."""

import base64
import io
from contextlib import suppress
from typing import Any

import PIL.Image

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.images import Image, Images
from ray_rlhf.core.records import Messages
from ray_rlhf.text.image_marks import MARKS, WRITTEN, mark, readable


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
    if not images:
        return messages
    messages, marks = readable(messages), list(map(mark, images))
    asked = [message for message in messages if message["role"] != "assistant"]
    written = sum(message["content"].count(WRITTEN) for message in asked)
    user = next((message for message in messages if message["role"] == "user"), None)
    if user and not written:
        user["content"] = "".join(marks) + user["content"]
        return messages
    if written != len(images):
        raise InputError(f"a prompt says {WRITTEN} {written} times for {len(images)} images")
    for message in asked:
        first, *rest = message["content"].split(WRITTEN)
        message["content"] = first + "".join(marks.pop(0) + after for after in rest)
    return messages


def _data_url(image: Image) -> str:
    """Of the file itself. It is smaller than a photo's pixels, and comes back as the same image."""
    data = image.read()
    kind = PIL.Image.open(io.BytesIO(data)).get_format_mimetype()
    kind = "image/jpeg" if kind == "image/mpo" else kind  # a phone's JPEG with a depth map
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
