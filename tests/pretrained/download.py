"""Fetch a model into the hub's cache and print its folder: `python download.py NAME`.

This runs in a process of its own, because the tests' processes are kept offline.
"""

import sys
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
)

NO_HUB = 3  # the exit status
# By name, since a mirror may not list a repository's files.
_NEEDED = "config.json", "tokenizer_config.json", "model.safetensors"
_OPTIONAL = "tokenizer.json", "vocab.txt", "generation_config.json"
_OPTIONAL += "preprocessor_config.json", "processor_config.json", "chat_template.json"


def download(name):
    paths = [hf_hub_download(name, file, etag_timeout=10) for file in _NEEDED]
    for file in _OPTIONAL:
        with suppress(RemoteEntryNotFoundError, LocalEntryNotFoundError):
            hf_hub_download(name, file, etag_timeout=10)
    return Path(paths[0]).parent


if __name__ == "__main__":
    try:
        print(download(sys.argv[1]))
    except LocalEntryNotFoundError as error:
        cause = error.__cause__ or error
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code < 500:
            raise  # the hub answered, and refused
        print(f"{type(cause).__name__}: {cause}")
        sys.exit(NO_HUB)
