"""Where a conversation's images go.

A message's `content` stays text, with a mark at the place of each image. The mark holds the image's
key, so whatever compares or hashes messages also tells their images apart. The `Image`s themselves
travel beside the messages.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.images import Image, Images
from ray_rlhf.core.records import Messages

WRITTEN = "<image>"  # how users write a mark, and how they are shown one
MARKS = re.compile("\ue000image ([0-9a-f]{64})\ue000")  # in private-use characters


def mark(image: Image) -> str:
    return f"\ue000image {image.key}\ue000"


def images_in(messages: Messages, known: Iterable[Image]) -> Images:
    """Those of the `known` images that the messages show, in order and with any repeats."""
    by_key = {image.key: image for image in known}
    keys = [key for message in messages for key in MARKS.findall(message["content"])]
    if not by_key.keys() >= set(keys):
        raise InputError("a message refers to an image that was not given")
    return tuple(by_key[key] for key in keys)


def count_places(turns: Messages, place: str = WRITTEN) -> int:
    return sum(turn["content"].count(place) for turn in turns if turn["role"] != "assistant")


def with_marks(turns: Messages, marks: Sequence[str], place: str = WRITTEN) -> Messages:
    """Put the marks where the turns say `place`, or else before the first user's text."""
    if not (count := count_places(turns, place)):
        first = next((at for at, turn in enumerate(turns) if turn["role"] == "user"), None)
        if first is None:
            raise InputError("there is an image, but no turn of the user's to show it in")
        opened = turns[first] | {"content": "".join(marks) + turns[first]["content"]}
        return [*turns[:first], opened, *turns[first + 1 :]]
    if count != len(marks):
        places = f"{WRITTEN} markers" if place == WRITTEN else "parts of the type 'image'"
        raise InputError(
            f"the number of images, {len(marks)}, is not that of the {places}, {count}"
        )
    following = iter(marks)
    return [
        turn
        if turn["role"] == "assistant"
        else turn | {"content": re.sub(place, lambda _: next(following), turn["content"])}
        for turn in turns
    ]


def readable(content: str | Messages) -> Any:
    """For rewards and logs: the text or the messages, with `<image>` in place of each mark."""
    if isinstance(content, str):
        return MARKS.sub(WRITTEN, content)
    return [turn | {"content": readable(turn["content"])} for turn in content]


def with_parts(message: dict[str, Any]) -> dict[str, Any]:
    """For a chat template: a message that has images gets a list of content parts."""
    if len(pieces := MARKS.split(message["content"])) == 1:
        return message
    parts = [
        {"type": "image"} if number % 2 else {"type": "text", "text": piece}
        for number, piece in enumerate(pieces)
        if piece
    ]
    return message | {"content": parts}
