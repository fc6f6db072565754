"""`serve`: runs and plain models behind an OpenAI-compatible endpoint, in this process."""

import ipaddress
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from ray_rlhf.commands.served_sources import open_sources
from ray_rlhf.core import notices
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.importing import import_libraries
from ray_rlhf.core.waiting import waiting

KEY_VARIABLE = "RAY_RLHF_API_KEY"


def serve(
    given: list[str],
    overrides: list[str],
    host: str,
    port: int,
    key: str | None,
    ready: Callable[[str, list[str], list[str]], None],
    name: str | None = None,
) -> None:
    """Until Ctrl-C. `ready` gets the base URL, the models' names, and notes for the user."""
    key = _checked_key(key, host)
    with ExitStack() as stack:
        with waiting("Starting the server"), open_sources(given, overrides) as opened:
            if name and len(opened) > 1:
                raise InputError(f"--name is for one model, but there are {len(opened)}")
            sources = {name or own: source for own, source in opened.items()}
            import_libraries()

            from ray_rlhf.commands.served_models import load_served
            from ray_rlhf.rollout.served.backend import ServedBackend
            from ray_rlhf.serving.endpoint import Endpoint

            backend = ServedBackend(list(sources), key)
            endpoint = stack.enter_context(closing(Endpoint(backend, host, port)))
            backend.load(*load_served(sources))
        with suppress(KeyboardInterrupt):
            ready(endpoint.base_url, backend.names, notices.take())
            while True:
                backend.step()


def _checked_key(key: str | None, host: str) -> str | None:
    """An empty key is refused, since `--api-key "$UNSET"` would leave the server open."""
    if key is None:
        if not _is_loopback(host):
            raise InputError(
                f"--host {host} is open to other machines, so it needs --api-key or {KEY_VARIABLE}"
            )
        return None
    if not ((key := key.strip()) and key.isascii() and key.isprintable()):
        raise InputError("the API key should be printable ASCII, and not empty")
    return key


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"
