"""Finding secrets in text, and keeping those that this process has seen out of its messages."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus

from ray_rlhf.core.errors import InputError, RunError

T = TypeVar("T")

HIDDEN = "(hidden)"
REFERENCE = re.compile(r"\$\{env:(\w+)\}")
_SHORTEST = 6  # a shorter value, such as a port, would match ordinary text
SECRET_WORD = (
    r"(?i:keys?|token|secrets?|passw(?:or)?d|passphrase|pwd|auth(?:orization)?|cookie|credentials?"
    r"|sig(?:nature)?)(?![a-z])"
)
# A URL's login; `?key=...` or `pwd=...`; a bearer token; a command's `--api-key ...`.
_SECRET_TEXT = re.compile(
    rf"://(?:[^/:@\s]*:)?([^/\s]+)@|{SECRET_WORD}=([^&;\s]+)|Bearer (\S+)"
    rf"|--[\w-]*{SECRET_WORD} (\S+)"
)
# In a command also a quoted value, and a header or JSON such as `X-Api-Key: ...`.
_SECRET_ARGUMENT = re.compile(
    rf"""{SECRET_WORD}(?:[= ]|"?: ?)(?:"([^"]+)"|'([^']+)')"""
    rf"""|{SECRET_WORD}: ?(?:Bearer |Basic )?([^\s"']+)"""
)
# In a command or after a URL's host, nothing need announce a secret. So there a word is taken for
# one unless it is a file's path, or all its pieces read as words or numbers.
_AFTER_HOST = re.compile(r"https?://[^/?#\s]*([^\s'\"]*)")
_PATH_STARTS = "/", "./", "../", "~/", "@"  # the last is that of an npm package
_PLAIN_PIECE = re.compile(
    r"[A-Z]?[a-z]{1,15}([A-Z][a-z]{2,12})*\d{0,2}|[A-Z]{1,10}\d?|\d{1,8}[a-zA-Z]?|.{,3}"
    r"|v\d(alpha|beta)\d?"
)
# The secrets that this process has seen, and what to show for each.
_known: dict[str, str] = {}
_declared: dict[str, str] = {}


def secrets_in_text(text: str, is_command: bool = False) -> list[str]:
    """The parts of a URL, a command or any other text that look secret."""
    parts = announced_secrets(text)
    words = re.split(r"[/?&#=]", "/".join(_AFTER_HOST.findall(text)))
    if is_command:
        parts += [part for found in _SECRET_ARGUMENT.findall(text) for part in found if part]
        words += re.split(r"[\s=,'\"]", _AFTER_HOST.sub("", text))
    return [*parts, *filter(_looks_generated, words)]


def announced_secrets(text: str) -> list[str]:
    """The secrets that a URL's syntax or a word such as `key` points to."""
    return [part for found in _SECRET_TEXT.findall(text) for part in found if part]


def expand(text: str) -> str:
    """The text with the value of each `${env:NAME}`, which is hidden from then on."""

    def value_of(found: re.Match[str]) -> str:
        if not (value := os.environ.get(found[1], "").strip()):
            raise InputError(f"a setting needs the environment variable {found[1]}")
        _declared.update(hide(value, found[0]))
        for part in secrets_in_text(value):  # a library may quote only a part of a URL
            _declared.update(hide(part, HIDDEN))
        return value

    return REFERENCE.sub(value_of, text)


def scrub(text: T) -> T:
    """Text or messages as they may be shown or stored: without any secret, declared or guessed."""
    return replaced(text, _known)


def without_declared(text: T) -> T:
    """Text or messages as the policy may read them: without the value of any `${env:NAME}`."""
    return replaced(text, _declared)


@contextmanager
def scrubbing_errors() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        error.args = (scrub(str(error)),)
        raise


def _looks_generated(word: str) -> bool:
    if len(word) < _SHORTEST or word.startswith(_PATH_STARTS) or "${env:" in word:
        return False
    return not all(map(_PLAIN_PIECE.fullmatch, re.split(r"[\W_]", word)))


def hide(secret: str, shown: str) -> dict[str, str]:
    """Returns the forms in which it is hidden from now on."""
    if len(secret) < _SHORTEST or REFERENCE.search(secret):
        return {}
    escaped = quote(secret), quote_plus(secret), repr(secret)[1:-1], json.dumps(secret)[1:-1]
    forms = dict.fromkeys((secret, *escaped), shown)
    _known.update(forms)
    _scrub_log_records()
    return forms


def replaced(value: Any, secrets: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: replaced(part, secrets) for key, part in value.items()}
    if isinstance(value, list):
        return [replaced(part, secrets) for part in value]
    if isinstance(value, str):
        for secret in sorted(secrets, key=len, reverse=True):
            value = value.replace(secret, secrets[secret])
    return value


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
