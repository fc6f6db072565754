"""The one way that files are fingerprinted. Runs store these hashes, so it must not change."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

_CHUNK_BYTES = 2**24


def fingerprint(parts: Iterable[Path | bytes], ends_only: bool = False) -> str:
    """The SHA-256 of the parts' contents, concatenated.

    With `ends_only`, only the first and last 16 MiB of a file count, so a large model is quick.
    """
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, bytes):
            digest.update(part)
            continue
        with part.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
                if ends_only:
                    file.seek(max(part.stat().st_size - _CHUNK_BYTES, file.tell()))
    return digest.hexdigest()
