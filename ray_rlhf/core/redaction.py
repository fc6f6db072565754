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
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus

from ray_rlhf.core.errors import InputError, RunError

T = TypeVar("T")

HIDDEN = "(hidden)"
REFERENCE = re.compile(r"\$\{env:(\w+)\}")
_SHORTEST = 6  # a shorter value, such as a port, would match ordinary text
_WORD = (
    r"(?i:keys?|token|secrets?|passw(?:or)?d|passphrase|pwd|auth(?:orization)?|cookie|credentials?"
    r"|sig(?:nature)?)(?![a-z])"
)
_MCP_VARIABLE = r"tools(\.\d+)?\.env"
_SECRET_SETTING = re.compile(rf"\.(args|request|{_MCP_VARIABLE})\..*{_WORD}|\.api_key$|\.headers\.")
_COMMAND_SETTING = re.compile(rf"\.(mcp|{_MCP_VARIABLE}\..*|vllm\.(command|args(\.\d+)?))$")
_TEXT_SETTING = re.compile(rf"\.(url|urls\.\d+|args\..*)$|{_COMMAND_SETTING.pattern}")
# A URL's login; `?key=...` or `pwd=...`; a bearer token; a command's `--api-key ...`.
_SECRET_TEXT = re.compile(
    rf"://(?:[^/:@\s]*:)?([^/\s]+)@|{_WORD}=([^&;\s]+)|Bearer (\S+)|--[\w-]*{_WORD} (\S+)"
)
# In a command also a quoted value, and a header or JSON such as `X-Api-Key: ...`.
_SECRET_ARGUMENT = re.compile(
    rf"""{_WORD}(?:[= ]|"?: ?)(?:"([^"]+)"|'([^']+)')|{_WORD}: ?(?:Bearer |Basic )?([^\s"']+)"""
)
# In a command or after a URL's host, nothing need announce a secret. So there a word is taken for
# one unless it is a file's path, or all its pieces read as words or numbers.
_AFTER_HOST = re.compile(r"https?://[^/?#\s]*([^\s'\"]*)")
_PATH_STARTS = "/", "./", "../", "~/", "@"  # the last is that of an npm package
_PLAIN_PIECE = re.compile(
    r"[A-Z]?[a-z]{1,15}([A-Z][a-z]{2,12})*\d{0,2}|[A-Z]{1,10}\d?|\d{1,8}[a-zA-Z]?|.{,3}"
    r"|v\d(alpha|beta)\d?"
)
# `answer_key: answer` or `stop_token: </answer>`: a doubtful name, with a value that text may have.
_PLAINLY_SECRET = re.compile(
    r"(?i)secret|pass|pwd|auth|cookie|credential|sig|api|access|private|session|\.(key|token)s?$"
)
_ORDINARY_VALUE = re.compile(r"[A-Z]?[a-z]{1,12}([ _/][a-z]{1,12}){0,2}|<[^<>]{1,20}>")
# These are there for credentials, whatever they hold, and may change freely.
_CREDENTIAL_SETTING = re.compile(r"(rewards|env\.tools)\.\d+\.(api_key|headers\..*)")
_SEALED = re.compile(r"(?s)(?P<shown>.*) scrypt:(?P<digest>[0-9a-f]{16})")
# The secrets that this process has seen, and what to show for each.
_known: dict[str, str] = {}
_declared: dict[str, str] = {}


def secrets_in(name: str, value: Any) -> list[str]:
    """The parts of a setting's value that look secret. `name` is dotted, and `value` may nest."""
    return [part for leaf in _leaves(name, value) for part in _secrets_in_leaf(*leaf)]


def announced_secrets(text: str) -> list[str]:
    """The secrets that a URL's syntax or a word such as `key` points to."""
    return [part for found in _SECRET_TEXT.findall(text) for part in found if part]


def without_secrets(name: str, value: Any) -> Any:
    """A copy of a setting's value, which may nest."""
    if isinstance(value, dict):
        return {key: without_secrets(f"{name}.{key}", one) for key, one in value.items()}
    if isinstance(value, list) and not _COMMAND_SETTING.search(name):
        return [without_secrets(f"{name}.{number}", one) for number, one in enumerate(value)]
    if secrets := dict.fromkeys(secrets_in(name, value), HIDDEN):
        return _replaced(value if isinstance(value, list) else str(value), secrets)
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
        for part in secrets_in(".url", value):  # a library may quote only a part of a URL
            _declared.update(_hide(part, HIDDEN))
        return value

    return REFERENCE.sub(value_of, text)


def hide_written(name: str, value: Any) -> None:
    """Have `scrub` hide the secrets in a setting's value, unless that would garble plain text."""
    for dotted, leaf in _leaves(name, value):
        ordinary = not _PLAINLY_SECRET.search(dotted) and _ORDINARY_VALUE.fullmatch(str(leaf))
        for secret in _secrets_in_leaf(dotted, leaf):
            if secret != leaf or not ordinary:
                _hide(secret, HIDDEN)


def scrub(text: T) -> T:
    """Text or messages as they may be shown or stored: without any secret, declared or guessed."""
    return _replaced(text, _known)


def without_declared(text: T) -> T:
    """Text or messages as the policy may read them: without the value of any `${env:NAME}`."""
    return _replaced(text, _declared)


@contextmanager
def scrubbing_errors() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        error.args = (scrub(str(error)),)
        raise


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A command's words stay together, since an option says what the next word is."""
    if isinstance(value, list) and _COMMAND_SETTING.search(name):
        yield name, " ".join(map(str, value))
    elif isinstance(value, dict | list):
        for key, one in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{name}.{key}" if name else str(key), one)
    else:
        yield name, value


def _secrets_in_leaf(name: str, value: Any) -> list[str]:
    if not isinstance(value, str | int) or isinstance(value, bool) or name.startswith("model."):
        return []
    is_whole = _SECRET_SETTING.search(name)
    if not (text := str(value)) or not (is_whole or _TEXT_SETTING.search(name)):
        return []
    parts = announced_secrets(text)
    words = re.split(r"[/?&#=]", "/".join(_AFTER_HOST.findall(text)))
    if _COMMAND_SETTING.search(name):
        parts += [part for found in _SECRET_ARGUMENT.findall(text) for part in found if part]
        words += re.split(r"[\s=,'\"]", _AFTER_HOST.sub("", text))
    parts += filter(_looks_generated, words)
    return [text, *parts] if is_whole else parts


def _looks_generated(word: str) -> bool:
    if len(word) < _SHORTEST or word.startswith(_PATH_STARTS) or "${env:" in word:
        return False
    return not all(map(_PLAIN_PIECE.fullmatch, re.split(r"[\W_]", word)))


def _hide(secret: str, shown: str) -> dict[str, str]:
    """Returns the forms in which it is hidden from now on."""
    if len(secret) < _SHORTEST or REFERENCE.search(secret):
        return {}
    escaped = quote(secret), quote_plus(secret), repr(secret)[1:-1], json.dumps(secret)[1:-1]
    forms = dict.fromkeys((secret, *escaped), shown)
    _known.update(forms)
    _scrub_log_records()
    return forms


def _replaced(value: Any, secrets: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(part, secrets) for key, part in value.items()}
    if isinstance(value, list):
        return [_replaced(part, secrets) for part in value]
    if isinstance(value, str):
        for secret in sorted(secrets, key=len, reverse=True):
            value = value.replace(secret, secrets[secret])
    return value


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
