"""The secrets in settings: expanding them where they are used, and hiding them everywhere else.

The user declares a secret with `${env:NAME}`, which is stored as written. That a written value is
one is only our guess, so it changes what is shown and stored, and never what is used or compared.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel

from ray_rlhf.config.fields import declaration, flatten, has_mark, is_under, name_in_run
from ray_rlhf.config.marks import Mark
from ray_rlhf.config.settings import Config
from ray_rlhf.core.records import LoggedSample
from ray_rlhf.core.redaction import (
    HIDDEN,
    REFERENCE,
    SECRET_WORD,
    expand,
    hide,
    replaced,
    scrub,
    secrets_in_text,
)

T = TypeVar("T")
_SECTIONS: Any = {"rewards": True, "env": True, "tracking": True, "rollout": {"vllm"}}
# `answer_key: answer` or `stop_token: </answer>`: a doubtful name, with a value that text may have.
_PLAINLY_SECRET = re.compile(
    r"(?i)secret|pass|pwd|auth|cookie|credential|sig|api|access|private|session|\.(key|token)s?$"
)
_ORDINARY_VALUE = re.compile(r"[A-Z]?[a-z]{1,12}([ _/][a-z]{1,12}){0,2}|<[^<>]{1,20}>")
_SEALED = re.compile(r"(?s)(?P<shown>.*) scrypt:(?P<digest>[0-9a-f]{16})")

# A key that no class declares, such as one under `args` or a misspelt one, is judged by its name.
_NAMES_SECRET = re.compile(rf"\.(args|request|env)\..*{SECRET_WORD}")
_NAMES_CREDENTIAL = re.compile(r"\.api_key$|\.headers\.")
_NAMES_URL = re.compile(r"\.(url|urls\.\d+)$")


def expanded(value: T, name: str) -> T:
    """A copy of the setting `name` with each `${env:NAME}` replaced. Its secrets become hidden."""
    node: Any = value
    if isinstance(node, BaseModel):
        own = {key: expanded(item, f"{name}.{key}") for key, item in node if key != "id"}
        node = node.model_copy(update=own)
    elif type(node) is dict:
        node = {key: expanded(item, f"{name}.{key}") for key, item in node.items()}
    elif type(node) is list:
        node = [expanded(item, f"{name}.{number}") for number, item in enumerate(node)]
    elif type(node) is str:
        node = expand(node)
    hide_written(name, value)
    return node


def variables(config: Config) -> set[str]:
    """The environment variables that the settings name."""
    values = flatten(config.model_dump(include=_SECTIONS)).values()
    return {name for item in values for name in REFERENCE.findall(str(item))}


def secrets_in(name: str, value: Any) -> list[str]:
    """The parts of a setting's value that look secret. `name` is dotted, and `value` may nest."""
    return [part for leaf in _leaves(name, value) for part in _secrets_in_leaf(*leaf)]


def without_secrets(name: str, value: Any) -> Any:
    """A copy of a setting's value, which may nest."""
    if isinstance(value, dict):
        return {key: without_secrets(f"{name}.{key}", item) for key, item in value.items()}
    if isinstance(value, list) and not _is_command(name):
        return [without_secrets(f"{name}.{number}", item) for number, item in enumerate(value)]
    if secrets := dict.fromkeys(secrets_in(name, value), HIDDEN):
        return replaced(value if isinstance(value, list) else str(value), secrets)
    return value


def sealed(name: str, value: Any) -> Any:
    """What a run's records hold of a setting: no secret, but enough to notice a change."""
    if is_under(name, Mark.CREDENTIAL):
        return HIDDEN
    shown = without_secrets(name, value)
    return value if shown == value else f"{shown} scrypt:{_digest(name, json.dumps(value))}"


def is_unchanged(name: str, stored: Any, now: Any) -> bool:
    """Either value may be `sealed`."""
    if is_under(name, Mark.CREDENTIAL):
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


def hide_written(name: str, value: Any) -> None:
    """Have `scrub` hide the secrets in a setting's value, unless that would garble plain text."""
    for dotted, leaf in _leaves(name, value):
        ordinary = not _PLAINLY_SECRET.search(dotted) and _ORDINARY_VALUE.fullmatch(str(leaf))
        for secret in _secrets_in_leaf(dotted, leaf):
            if secret != leaf or not ordinary:
                hide(secret, HIDDEN)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A command's words stay together, since an option says what the next word is."""
    if isinstance(value, list) and _is_command(name):
        yield name, " ".join(map(str, value))
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{name}.{key}" if name else str(key), item)
    else:
        yield name, value


@cache
def _digest(name: str, text: str) -> str:
    """Slow to compute, so that a password cannot be found from it by trying many."""
    return hashlib.scrypt(text.encode(), salt=name.encode(), n=2**14, r=8, p=1, dklen=8).hex()


def redacted_settings(config: Config) -> dict[str, Any]:
    """By dotted name."""
    sections = config.model_dump(mode="json")
    return flatten({name: redacted(name, section) for name, section in sections.items()})


def redacted(name: str, value: Any) -> Any:
    """A secret loses its value, and a URL also its login and query. `value` may be nested."""
    return _with_bare_urls(without_secrets(name, value))


def _with_bare_urls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_bare_urls(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_bare_urls, value))
    if isinstance(value, str) and re.match(r"[\w+.-]+://", value):
        return re.sub(r"(?<=//)[^/]*@|\?.*", "", value)
    return value


def redacted_episode(config: Config, episode: LoggedSample) -> LoggedSample:
    """One that holds a secret of `env` also loses its token ids, which would spell it."""
    expanded(config.env, "env")  # this process may not have seen those secrets yet
    names = "prompt", "response", "messages", "sequences"
    texts = {name: getattr(episode, name) for name in names}
    if (shown := scrub(texts)) == texts:
        return episode
    no_ids: dict[str, Any] = {"prompt_ids": [], "response_ids": [], "response_mask": []}
    shown["sequences"] = episode.sequences and [part | no_ids for part in shown["sequences"]]
    return replace(episode, **shown, **no_ids)


def has_secrets(settings: Mapping[str, Any]) -> bool:
    """Whether a file with these settings should be its owner's alone."""
    return any(not REFERENCE.search(part) for part in secrets_in("", dict(settings)))


def _secrets_in_leaf(name: str, value: Any) -> list[str]:
    if not isinstance(value, str | int) or isinstance(value, bool) or not (text := str(value)):
        return []
    setting, is_command = name_in_run(name), _is_command(name)
    is_whole = is_under(setting, Mark.CREDENTIAL) or (
        is_under(setting, Mark.SECRET_BY_NAME) and _NAMES_SECRET.search(setting)
    )
    is_text = is_command or is_under(setting, Mark.SECRET_IN_TEXT)
    if _is_undeclared(setting) and not setting.startswith("model."):  # its headers are plain text
        is_whole = is_whole or _NAMES_CREDENTIAL.search(name)
        is_text = is_text or bool(_NAMES_URL.search(name))
    if is_whole:
        return [text, *secrets_in_text(text, is_command)]
    return secrets_in_text(text, is_command) if is_text else []


def _is_command(name: str) -> bool:
    if _is_undeclared(setting := name_in_run(name)):
        return name.endswith(".mcp")
    return has_mark(setting, Mark.SECRET_IN_COMMAND)


def _is_undeclared(setting: str) -> bool:
    return declaration(setting).types <= {Any}
