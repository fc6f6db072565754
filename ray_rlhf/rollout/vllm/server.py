"""What a server that we start has in common with one that we join: adapters, and deaths."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ray_rlhf.config.specs import ServerSpec
from ray_rlhf.core import notices
from ray_rlhf.core.errors import RunError
from ray_rlhf.rollout.vllm.client import LOAD_ADAPTER, Client, ImagesRefused, Refused, ServerDown


class Server(ABC):
    """Many threads call `complete`. After a death one brings the server back, and all retry."""

    client: Client
    load_advice: str  # for when it refuses an adapter
    image_advice: str
    max_stop_strings: int | None = None

    def __init__(self, spec: ServerSpec) -> None:
        self.spec, self.lock = spec, threading.Lock()
        self.failure: RunError | None = None  # no thread goes on once this is set
        self.loaded, self.deaths = False, 0
        self.slowest = 0.0  # of its completions so far, in seconds

    @contextmanager
    def serving(self, adapter: Path) -> Iterator[None]:
        """Sample with this adapter in the block. vLLM caches by its name, which must be new."""
        self.adapter, self.loaded, self.deaths, self.failure = adapter, False, 0, None
        try:
            yield
        finally:
            self.abandon()
            if self.loaded:
                self.client.abandon()
                with suppress(ServerDown, Refused):
                    self.client.post("/v1/unload_lora_adapter", {"lora_name": adapter.name})

    def abandon(self) -> None:
        self.failure = RunError("the request was abandoned")

    def complete(self, **options: Any) -> tuple[list[int], list[float]]:
        while True:
            with self._alone():
                name, deaths = self._load(), self.deaths
            try:
                return self._complete_in_time(model=name, **options)
            except ImagesRefused as error:
                raise RunError(f"{error}. {self.image_advice}") from None
            except (ServerDown, Refused) as error:
                if isinstance(error, Refused) and error.status != 404:  # 404: it has restarted
                    raise
                with self._alone():
                    if deaths == self.deaths:
                        self._died(error)

    @abstractmethod
    def bring_up(self) -> None:
        """Return once the server can sample."""

    @abstractmethod
    def make_room(self, tokens: int) -> None:
        """Called before a request whose samples may have more `tokens` than the run's own."""

    def accept_images(self) -> None:  # noqa: B027
        """Called before a request that may have images."""

    def rest(self) -> None:  # noqa: B027
        """Called when a request is done."""

    def stop(self) -> None:  # noqa: B027
        """End the server's processes, if they are ours."""

    def logged_error(self) -> str:
        return ""

    @abstractmethod
    def describe(self) -> str:
        """The server, for the user."""

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """One thread at a time. Once one has given up, the others raise its error."""
        with self.lock:
            if self.failure:
                raise self.failure
            try:
                yield
            except RunError as error:
                self.failure = error
                raise

    def _complete_in_time(self, **options: Any) -> tuple[list[int], list[float]]:
        """By default ten minutes and a second a token, or ten times the slowest call so far."""
        stall, began = self.spec.stall_seconds or math.inf, time.monotonic()
        seconds = max(stall * (10 + options["max_tokens"] / 60), 10 * self.slowest)
        try:
            return self.client.complete(seconds, **options)
        finally:
            self.slowest = max(self.slowest, time.monotonic() - began)

    def _load(self) -> str:
        """Returns the adapter's name, once the server has it."""
        while not self.loaded and not self.failure:
            try:
                self.bring_up()
                body = {"lora_name": self.adapter.name, "lora_path": str(self.adapter)}
                self.client.post(LOAD_ADAPTER, body | {"load_inplace": True})
                self.loaded = True
            except ServerDown as error:
                self._died(error)
            except Refused as error:
                raise RunError(f"{error}. {self.load_advice}") from None
        return self.adapter.name

    def _died(self, cause: RunError) -> None:
        self.loaded, self.deaths = False, self.deaths + 1
        self.stop()
        if self.deaths > (most := self.spec.max_restarts):
            raise RunError(
                f"{self.describe()} died more often than cluster.max_restarts ({most}) allows. "
                f"The last time, {cause}{self.logged_error()}"
            )
        notices.post(f"{self.describe()} died, and its unfinished samples were drawn again")
