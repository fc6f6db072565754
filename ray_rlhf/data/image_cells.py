"""Reading an image from the forms that a cell or a content part may hold it in."""

import hashlib
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import PIL.Image

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.images import Image, data_url_bytes
from ray_rlhf.core.input_limits import IMAGE_SIZE
from ray_rlhf.text.conversation import is_image_part
from ray_rlhf.text.image_marks import WRITTEN

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_DATA_URL = re.compile(r"data:[\w/+.-]*;base64,[\w+/=%-]*")
_HOLDERS = ("bytes", "image", "path", "image_url", "url")  # of `datasets`, verl and OpenAI
_sizes: dict[str, tuple[int, int]] = {}  # by key; rows are read several times, but decoded once


def read_image(value: Any, folder: Path | None, what: str) -> Image:
    """From a path, bytes, a data URL, a PIL image, or a mapping that holds one of those.

    A path is relative to `folder`, or else to the working directory. Its image stays on disk.
    """
    while isinstance(value, dict) and (key := next(filter(value.get, _HOLDERS), None)):
        value = value[key]
    if isinstance(value, PIL.Image.Image):
        return Image.from_pil(value, what)
    if isinstance(value, bytes | bytearray):
        return _checked(bytes(value), what)
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{what} should be a path, bytes or a PIL image, not {value!r:.80}")
    name = str(value).strip()
    if name[:5].lower() == "data:":
        return _checked(data_url_bytes(name, what), what)
    if name[:7].lower() == "file://":
        name = unquote(urlsplit(name).path)
    elif _URL.match(name):
        raise InputError(f"{what} is a URL, and none is fetched; download it, and give its path")
    return _of_file(name, folder or Path(), what)


def without_image_data(value: Any) -> Any:
    """A cell, with no more than a word in place of each image that it holds. Paths stay."""
    if isinstance(value, str):
        return _DATA_URL.sub(WRITTEN, value) if ";base64," in value else value
    if isinstance(value, bytes | bytearray | PIL.Image.Image):
        return WRITTEN
    if isinstance(value, dict):
        if value.get("type") and is_image_part(value):
            return {"type": "image"}
        return {key: without_image_data(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_image_data, value))
    return str(value) if isinstance(value, os.PathLike) else value


def _of_file(name: str, folder: Path, what: str) -> Image:
    """The name may have been written on Windows."""
    spellings = [folder / one for one in (name, name.replace("\\", "/"))]
    path = next(filter(os.path.isfile, spellings), None)
    if path is None:
        raise InputError(f"{what} is missing: there is no file {spellings[0].absolute()!s:.300}")
    what = f"{what}, {path},"
    try:
        IMAGE_SIZE.check(path.stat().st_size, what)
        return replace(_checked(path.read_bytes(), what), source=path.absolute())
    except OSError as error:
        raise InputError(f"{what} cannot be read: {error.strerror}") from None


def _checked(data: bytes, what: str) -> Image:
    if (key := hashlib.sha256(data).hexdigest()) not in _sizes:
        _sizes[key] = Image.from_bytes(data, what).size
    return Image(key, _sizes[key], data)
