"""Reading and writing a run's files, so that a crash leaves either the old one or the new."""

import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ray_rlhf.config.loading import read_raw
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.storage import Remote, is_uri


def stored_config(uri: str) -> dict[str, Any]:
    """The config.yaml of the run at `uri`, unchecked; empty if there is none."""
    with suppress(OSError, ValueError, InputError), TemporaryDirectory() as copy:
        if is_uri(uri):
            Remote(uri).download("config.yaml", Path(copy))
        return read_raw(Path(copy if is_uri(uri) else uri, "config.yaml").absolute())
    return {}


def stored_settings(uri: str) -> dict[str, Any]:
    """Only its groups of settings."""
    return {name: own for name, own in stored_config(uri).items() if isinstance(own, dict | list)}


def write_into(uri: str, name: str, content: bytes) -> None:
    if not is_uri(uri):
        return write_atomically(Path(uri, name), content)
    remote = Remote(uri)
    with remote.errors_as_bad_input(), remote.write(name) as file:
        file.write(content)


def append(path: Path, content: bytes, private: bool = False) -> None:
    """Add all of it or, if that fails, nothing. A new `private` file is its owner's alone."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600 if private else 0o666)
    size = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        os.truncate(path, size)
        raise


def write_atomically(path: Path, content: bytes, private: bool = False) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    append(partial, content, private)
    partial.replace(path)
