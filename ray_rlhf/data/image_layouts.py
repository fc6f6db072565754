"""Putting the images of a row's `images` or `image` column at their places in its messages."""

import re
from dataclasses import replace
from typing import Any

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.records import Messages
from ray_rlhf.data.cells import EMPTY_PART, Cells
from ray_rlhf.data.image_cells import without_image_data
from ray_rlhf.data.items import Item, as_messages
from ray_rlhf.text.image_marks import WRITTEN, count_places, with_marks

_COLUMNS = ("images", "image")


def with_images(item: Item, cells: Cells, renamed: dict[str, str]) -> Item:
    """The item with a mark for each image. `renamed` is `data.columns`.

    The places are its parts `{"type": "image"}`, or else each `<image>`, or else the start of the
    first user's turn.
    """
    in_parts = list(cells.images)
    names = [
        name
        for name in _COLUMNS
        if name in cells.values and (name not in cells.read or renamed.get(name) == name)
    ]
    marks = next(filter(None, (_marks(cells, name) for name in names)), [])
    prompt = as_messages(item.prompt)
    sides = [prompt + reply for reply in item.replies] or [prompt]
    has_parts = any(count_places(side, EMPTY_PART) for side in sides)
    if not (marks or has_parts or in_parts):
        if names and _lacks_its_image(prompt):
            cells.refuse(f"the text has {WRITTEN}, but '{names[0]}' has no image")
        return item
    if item.raw:
        cells.refuse("a row of plain 'text' cannot have an image; give a prompt and a completion")
    if has_parts or list(cells.images) != in_parts:  # or else the column repeats what parts hold
        try:
            sides = [
                with_marks(side, marks, EMPTY_PART if has_parts else WRITTEN) for side in sides
            ]
        except InputError as error:
            cells.refuse(str(error))
    prompt = sides[0][: len(prompt)]
    read = {str(name).strip().lower() for name in cells.read}
    return replace(
        item,
        prompt=prompt[0]["content"] if isinstance(item.prompt, str) else prompt,
        replies=[side[len(prompt) :] for side in sides[: len(item.replies)]],
        images=tuple(cells.images.values()),
        fields={},
        columns={
            name: without_image_data(value) if str(name).strip().lower() in read else value
            for name, value in item.columns.items()
        },
    )


def _marks(cells: Cells, name: str) -> list[str]:
    value = cells.get(name)
    if value is None or cells.is_empty(name):
        return []
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        cells.values[name] = re.sub(r"""(['"])\s+(?=\1)""", r"\1, ", value)  # NumPy omits commas
        value = cells.structure(name)
    listed = value if isinstance(value, list | tuple) else [value]
    return [cells.image(one, f" of '{name}'") for one in listed if not _is_null(one)]


def _is_null(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_null, value.values()))
    return value is None or (isinstance(value, str) and not value.strip())


def _lacks_its_image(prompt: Messages) -> bool:
    """In a row without images `<image>` is text, unless it stands where a marker would."""
    asked = (turn["content"].strip() for turn in prompt if turn["role"] == "user")
    return any(text.startswith(WRITTEN) or text.endswith(WRITTEN) for text in asked)
