"""An image in a prompt: checking its file, decoding it, and keeping it out of memory."""

import base64
import binascii
import hashlib
import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self
from urllib.parse import unquote

import numpy as np
import PIL.Image

from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.input_limits import IMAGE_PIXELS, IMAGE_SIZE

# Pillow reads more, and some of them by running other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_DAMAGED = (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, struct.error)
_ORIENTATION = 0x0112  # EXIF's tag. Pillow's own function for it fails on other tags' bad values.
_UPRIGHT = {
    2: PIL.Image.Transpose.FLIP_LEFT_RIGHT,
    3: PIL.Image.Transpose.ROTATE_180,
    4: PIL.Image.Transpose.FLIP_TOP_BOTTOM,
    5: PIL.Image.Transpose.TRANSPOSE,
    6: PIL.Image.Transpose.ROTATE_270,
    7: PIL.Image.Transpose.TRANSVERSE,
    8: PIL.Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Image:
    """Two images are equal if their files have the same bytes.

    One that is on disk takes its bytes along when it is pickled, so workers need no shared disk.
    """

    key: str  # the SHA-256 of those bytes, in hex
    size: tuple[int, int] = field(compare=False)  # width and height, once it is upright
    source: bytes | Path = field(compare=False, repr=False)

    @classmethod
    def from_bytes(cls, data: bytes, what: str = "the image") -> Self:
        """Raises an `InputError` about `what` unless all of it can be decoded."""
        IMAGE_SIZE.check(len(data), what)
        return cls(hashlib.sha256(data).hexdigest(), _checked_size(data, what), data)

    @classmethod
    def from_data_url(cls, url: str, what: str = "the image") -> Self:
        """From `data:image/png;base64,...`. Any other URL is refused, and never fetched."""
        return cls.from_bytes(data_url_bytes(url, what), what)

    @classmethod
    def from_pil(cls, picture: PIL.Image.Image, what: str = "the image") -> Self:
        IMAGE_PIXELS.check(picture.width * picture.height, what)
        with _decoding(what):
            upright, file = _as_rgb(picture), io.BytesIO()
            upright.save(file, "PNG", compress_level=1)
        return cls(hashlib.sha256(file.getvalue()).hexdigest(), upright.size, file.getvalue())

    def read(self) -> bytes:
        """The file's bytes."""
        if isinstance(self.source, bytes):
            return self.source
        try:
            data = self.source.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read the image {self.source}: {error.strerror}") from None
        if hashlib.sha256(data).hexdigest() != self.key:
            raise InputError(f"the image {self.source} has changed since it was read; restore it")
        return data

    def open(self) -> PIL.Image.Image:
        """In RGB, and turned as its EXIF says."""
        return _as_rgb(_opened(self.read()))

    def data_url(self) -> str:
        """As a PNG of the pixels that `open` gives, so that every reader sees the same ones."""
        return _data_url(self.open(), "PNG", compress_level=1)

    def preview(self, side: int, quality: int) -> str:
        """A JPEG's data URL, with at most `side` pixels each way and none of the metadata."""
        picture = _opened(self.read())
        picture.draft(None, (side, side))  # a JPEG is then decoded at a lower resolution
        picture = _as_rgb(picture)
        picture.thumbnail((side, side))
        return _data_url(picture, "JPEG", quality=quality)

    @property
    def file_size(self) -> int:
        source = self.source
        return len(source) if isinstance(source, bytes) else source.stat().st_size

    def on_disk(self) -> Self:
        """The same image, with its bytes in a temporary file that lasts as long as this process."""
        if isinstance(self.source, Path):
            return self
        if not (path := Path(_spool().name, self.key)).exists():
            try:
                path.with_suffix(".part").write_bytes(self.source)
                path.with_suffix(".part").replace(path)
            except OSError as error:
                raise InputError(
                    f"cannot keep the images in {path.parent}: {error.strerror}; set TMPDIR to a "
                    "folder with room for them"
                ) from None
        return replace(self, source=path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Image, (self.key, self.size, self.read())

    def __deepcopy__(self, memo: object) -> Self:
        return self


Images = tuple[Image, ...]  # a prompt's, in the order of their placeholders


def data_url_bytes(url: str, what: str) -> bytes:
    head, _, payload = url.strip().partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise InputError(
            f"{what} should be data, as in data:image/png;base64,..., and not {url!r:.80}; "
            "no URL is fetched"
        )
    try:
        text = "".join(unquote(payload).split()).rstrip("=")
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
    except (binascii.Error, ValueError):
        raise InputError(f"{what} is not valid base64") from None


def _data_url(picture: PIL.Image.Image, kind: str, **options: Any) -> str:
    picture.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


@cache
def _spool() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="ray-rlhf-images-")


@cache
def _formats() -> list[str]:
    PIL.Image.init()
    return [name for name in _FORMATS if name in PIL.Image.OPEN]


def _opened(data: bytes) -> PIL.Image.Image:
    return PIL.Image.open(io.BytesIO(data), formats=_formats())


def _checked_size(data: bytes, what: str) -> tuple[int, int]:
    """The limit on pixels is checked from the header, before any is decoded."""
    with _decoding(what):
        picture = _opened(data)
        IMAGE_PIXELS.check(picture.width * picture.height, what)
        picture.load()
        sideways = picture.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
    return (picture.height, picture.width) if sideways else picture.size


@contextmanager
def _decoding(what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of sizes, and of damaged metadata
            yield
    except PIL.Image.DecompressionBombError:
        raise IMAGE_PIXELS.error(what) from None
    except PIL.UnidentifiedImageError:
        raise InputError(f"{what} is not an image in {', '.join(_formats())}") from None
    except _DAMAGED as error:
        raise InputError(f"{what} is damaged: {first_line(error)}") from None


def _as_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Transparent parts become white. Pillow alone would clip 16-bit grey to white."""
    picture.load()
    if (turn := _UPRIGHT.get(picture.getexif().get(_ORIENTATION, 1))) is not None:
        picture = picture.transpose(turn)
    if picture.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(picture, np.float32))
        tops = {"I": (255, 65535), "F": (1, 255, 65535)}.get(picture.mode, (65535,))
        top = next((top for top in tops if values.max() <= top), values.max())
        picture = PIL.Image.fromarray((values.clip(0) * (255 / top)).round().astype(np.uint8))
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    picture = picture.convert("RGB")
    picture.info = {}  # or a processor might turn it again
    return picture
