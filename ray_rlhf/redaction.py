"""Recognising the secrets in settings, and keeping them out of messages and logs."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.parse import quote, quote_plus

from ray_rlhf.errors import InputError, RunError

HIDDEN = "(hidden)"
REFERENCE = re.compile(r"\$\{env:(\w+)\}")
_SHORTEST = 6  # a shorter value, such as a port, would match ordinary text
_WORD = (
    r"(?i:keys?|token|secrets?|passw(?:or)?d|passphrase|pwd|auth(?:orization)?|cookie|credentials?"
    r"|sig(?:nature)?)(?![a-z])"
)
_SECRET_SETTING = re.compile(rf"\.(args|request)\..*{_WORD}|\.api_key$|\.headers\.")
_TEXT_SETTING = re.compile(r"\.(url|urls\.\d+|mcp|args\..*)$")
# A URL's login; `?key=...` or `pwd=...`; a bearer token; a command's `--api-key ...`.
_SECRET_TEXT = re.compile(
    rf"://(?:[^/:@\s]*:)?([^/\s]+)@|{_WORD}=([^&;\s]+)|Bearer (\S+)|--[\w-]*{_WORD} (\S+)"
)
_known: dict[str, str] = {}  # each secret that this process has seen, and what to show for it


def secrets_in(name: str, value: Any) -> list[str]:
    """The parts of one setting's value that look secret. `name` is dotted."""
    if not isinstance(value, str | int) or isinstance(value, bool) or name.startswith("model."):
        return []
    text = str(value)
    inner = [part for found in _SECRET_TEXT.findall(text) for part in found if part]
    if _SECRET_SETTING.search(name):
        return [text, *inner] if text else []
    return inner if _TEXT_SETTING.search(name) else []


def without_secrets(name: str, value: Any) -> Any:
    for part in secrets_in(name, value):
        value = str(value).replace(part, HIDDEN)
    return value


def expand(text: str) -> str:
    """The text with the value of each `${env:NAME}`, which is hidden from then on."""

    def value_of(found: re.Match[str]) -> str:
        if not (value := os.environ.get(found[1], "").strip()):
            raise InputError(f"a setting needs the environment variable {found[1]}")
        hide(value, found[0])
        for part in secrets_in(".url", value):  # a library may quote only a part of a URL
            hide(part)
        return value

    return REFERENCE.sub(value_of, text)


def hide(secret: str, shown: str = HIDDEN) -> None:
    if len(secret) >= _SHORTEST and not REFERENCE.search(secret):
        forms = secret, quote(secret), quote_plus(secret), repr(secret)[1:-1]
        _known.update(dict.fromkeys(forms, shown))
        _scrub_log_records()


def scrub(text: str) -> str:
    """The text without any secret that was given to `hide`."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, _known[secret])
    return text


@contextmanager
def scrubbing_errors() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        error.args = (scrub(str(error)),)
        raise


@cache
def _scrub_log_records() -> None:
    """Libraries log the URLs that they retry."""
    usual = logging.getLogRecordFactory()

    def scrubbed(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = usual(*arguments, **options)
        message = record.getMessage
        vars(record)["getMessage"] = lambda: scrub(message())
        return record

    logging.setLogRecordFactory(scrubbed)
