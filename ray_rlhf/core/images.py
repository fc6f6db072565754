"""An image in a prompt."""

import hashlib
import io
from dataclasses import dataclass, field
from typing import Self

import PIL.Image
import PIL.ImageOps


@dataclass(frozen=True)
class Image:
    """Two images are equal if their files have the same bytes."""

    key: str  # the SHA-256 of those bytes, in hex
    data: bytes = field(compare=False, repr=False)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(hashlib.sha256(data).hexdigest(), data)

    def read(self) -> bytes:
        """The file's bytes."""
        return self.data

    def open(self) -> PIL.Image.Image:
        """In RGB, and turned as its EXIF says."""
        return PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(self.read()))).convert("RGB")


Images = tuple[Image, ...]  # a prompt's, in the order of their placeholders
