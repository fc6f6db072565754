"""Recognising the secrets in settings, and keeping them out of messages and files.

The user declares a secret with `${env:NAME}`. That a written value is one is only our guess, so it
changes what is shown and stored, and never what is used or compared.
"""

import hashlib
import json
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
# `answer_key: answer` or `stop_token: </answer>`: a doubtful name, with a value that text may have.
_PLAINLY_SECRET = re.compile(
    r"(?i)secret|pass|pwd|auth|cookie|credential|sig|api|access|private|session|\.(key|token)s?$"
)
_ORDINARY_VALUE = re.compile(r"[A-Z]?[a-z]{1,12}([ _/][a-z]{1,12}){0,2}|<[^<>]{1,20}>")
# These are there for credentials, whatever they hold, and may change freely.
_CREDENTIAL_SETTING = re.compile(r"rewards\.\d+\.(api_key|headers\..*)")
_SEALED = re.compile(r"(?s)(?P<shown>.*) scrypt:(?P<digest>[0-9a-f]{16})")
# The secrets that this process has seen, and what to show for each.
_known: dict[str, str] = {}
_declared: dict[str, str] = {}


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


def sealed(name: str, value: Any) -> Any:
    """What a run's records hold of a setting: no secret, but enough to notice a change."""
    if _CREDENTIAL_SETTING.fullmatch(name):
        return HIDDEN
    shown = without_secrets(name, value)
    return value if shown == value else f"{shown} scrypt:{_digest(name, json.dumps(value))}"


def is_unchanged(name: str, stored: Any, now: Any) -> bool:
    """Either value may be `sealed`."""
    if _CREDENTIAL_SETTING.fullmatch(name):
        return True
    seals = [_SEALED.fullmatch(str(value)) for value in (stored, now)]
    if stored == now or not any(seals):
        return stored == now
    before, after = (
        seal["digest"] if seal else _digest(name, json.dumps(value))
        for seal, value in zip(seals, (stored, now), strict=True)
    )
    return before == after


def is_only_hidden(stored: Any) -> bool:
    """Whether a secret was taken out of a stored value, with no hash left in its place."""
    return HIDDEN in str(stored) and not _SEALED.fullmatch(str(stored))


def unsealed(name: str, value: Any) -> Any:
    """What may be shown of a value, whether it is `sealed` or not."""
    seal = _SEALED.fullmatch(str(value))
    return seal["shown"] if seal else without_secrets(name, value)


def expand(text: str) -> str:
    """The text with the value of each `${env:NAME}`, which is hidden from then on."""

    def value_of(found: re.Match[str]) -> str:
        if not (value := os.environ.get(found[1], "").strip()):
            raise InputError(f"a setting needs the environment variable {found[1]}")
        _declared.update(_hide(value, found[0]))
        hide_written(".url", value)  # a library may quote only a part of a URL
        return value

    return REFERENCE.sub(value_of, text)


def hide_written(name: str, value: Any) -> None:
    """Have `scrub` hide the secrets in a setting's value, unless that would garble plain text."""
    ordinary = not _PLAINLY_SECRET.search(name) and _ORDINARY_VALUE.fullmatch(str(value))
    for secret in secrets_in(name, value):
        if secret != value or not ordinary:
            _hide(secret, HIDDEN)


def scrub(text: str) -> str:
    """The text as it may be shown or stored: without any secret, declared or guessed."""
    return _replaced(text, _known)


def without_declared(text: str) -> str:
    """The text as the policy may read it: without the value of any `${env:NAME}`."""
    return _replaced(text, _declared)


@contextmanager
def scrubbing_errors() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        error.args = (scrub(str(error)),)
        raise


def _hide(secret: str, shown: str) -> dict[str, str]:
    """Returns the forms in which it is hidden from now on."""
    if len(secret) < _SHORTEST or REFERENCE.search(secret):
        return {}
    forms = dict.fromkeys((secret, quote(secret), quote_plus(secret), repr(secret)[1:-1]), shown)
    _known.update(forms)
    _scrub_log_records()
    return forms


def _replaced(text: str, secrets: dict[str, str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, secrets[secret])
    return text


@cache
def _digest(name: str, text: str) -> str:
    """Slow to compute, so that a password cannot be found from it by trying many."""
    return hashlib.scrypt(text.encode(), salt=name.encode(), n=2**14, r=8, p=1, dklen=8).hex()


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
