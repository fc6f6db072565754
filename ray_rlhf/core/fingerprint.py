"""Fingerprints of files. Runs store these hashes, so they must not change."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

_CHUNK_BYTES = 2**24
_SAMPLE_BYTES = 2**14
_LONGEST_HEADER = 10**8  # safetensors' own limit


def fingerprint(parts: Iterable[Path | bytes]) -> str:
    """The SHA-256 of the parts' contents, concatenated."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, bytes):
            digest.update(part)
            continue
        with part.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    return digest.hexdigest()


def weights_fingerprint(files: Iterable[Path]) -> str:
    """Of each tensor's name, type and shape, and of 16 KiB from its start, its middle and its end.

    Training or merging changes a tensor throughout, so this notices it without reading a large
    model whole. It does not depend on how the tensors are divided among the safetensors files.
    """
    digests = []
    for path in files:
        try:
            digests += list(_tensor_digests(path))
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
            digests.append(f"damaged, of {path.stat().st_size} bytes")  # loading it will say so
    return fingerprint(digest.encode() for digest in sorted(digests))


def _tensor_digests(path: Path) -> Iterator[str]:
    with path.open("rb", buffering=0) as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER)))
        header.pop("__metadata__", None)
        data = file.tell()
        for name, tensor in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, end = tensor["data_offsets"]
            size = min(end - start, _SAMPLE_BYTES)
            parts = [json.dumps([name, tensor["dtype"], tensor["shape"]]).encode()]
            for offset in start, start + (end - start - size) // 2, end - size:
                file.seek(data + offset)
                parts.append(file.read(size))
            yield fingerprint(parts)
