"""The credentials and environment variables that the driver passes to every worker."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from ray_rlhf.config.secrets import variables
from ray_rlhf.config.settings import Config

_PASSED_ON = (
    *("HF_ENDPOINT", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "VLLM_API_KEY"),
    *("AWS_", "AZURE_", "GOOGLE_CLOUD_"),
)
_GOOGLE_FILE = "GOOGLE_APPLICATION_CREDENTIALS"
_GOOGLE_CONTENT = f"{_GOOGLE_FILE}'s content"
_GCLOUD_LOGIN = ".config/gcloud/application_default_credentials.json"


def driver_secrets(config: Config) -> dict[str, str]:
    """The credentials for the hub, for object stores and for vLLM, and each `${env:NAME}`."""
    from huggingface_hub import get_token  # it reads HF_ENDPOINT, which a worker has yet to set

    named = variables(config)
    own = {k: value for k, value in os.environ.items() if k.startswith(_PASSED_ON) or k in named}
    if token := get_token():  # also that of `hf auth login`
        own["HF_TOKEN"] = token
    file = Path(os.environ.get(_GOOGLE_FILE) or Path.home() / _GCLOUD_LOGIN).absolute()
    if content := _read(file):
        own |= {_GOOGLE_FILE: str(file), _GOOGLE_CONTENT: content}
    return own


def use_secrets(secrets: dict[str, str]) -> None:
    """In a worker. Google's libraries want a file, so a node that lacks it gets one in memory."""
    own = dict(secrets)
    if (content := own.pop(_GOOGLE_CONTENT, None)) and _read(Path(own[_GOOGLE_FILE])) != content:
        own[_GOOGLE_FILE] = _file_in_memory(content)
    os.environ.update(own)


def _read(file: Path) -> str | None:
    with suppress(OSError, UnicodeError):
        return file.read_text(encoding="utf-8")
    return None


@cache
def _file_in_memory(content: str) -> str:
    descriptor = os.memfd_create("credentials")
    os.write(descriptor, content.encode())
    return f"/proc/{os.getpid()}/fd/{descriptor}"
