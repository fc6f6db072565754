"""Requests and replies between the tests' process and the solution's, as lines of JSON.

Either end may ask. While it waits for the reply, it serves the other's requests, such as the calls
of a function that it passed.
"""

from _thread import RLock
from json import dumps, loads
from typing import IO, Any

from ray_rlhf.rewards.code_harness.codec import Codec
from ray_rlhf.rewards.code_harness.proxies import perform
from ray_rlhf.rewards.code_harness.surroundings import Surroundings


class Gone(BaseException):
    """The other process has ended or talks nonsense. No `except Exception` in a test hides that."""


class Bridge:
    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], guarded: bool) -> None:
        """The `guarded` end is the tests', which trusts nothing that it is sent."""
        self.incoming, self.outgoing, self.guarded = incoming, outgoing, guarded
        self.codec, self.surroundings = Codec(self), Surroundings()
        self.lock, self.depth, self.gone = RLock(), 0, False

    def request(self, operation: str, target: Any, *arguments: Any) -> Any:
        with self.lock:
            outermost = self.guarded and not self.depth
            self.depth += 1
            try:
                self.send("request", (operation, target, *arguments), outermost)
                kind, content = self.receive()
                while kind == "request":
                    self.send(*self._answer(content))
                    kind, content = self.receive()
            finally:
                self.depth -= 1
        if kind == "raised":
            raise content
        return content

    def serve(self) -> None:
        """Answer until the other end closes. The lock is free meanwhile, for a call's threads."""
        with self.lock:
            _, content = self.receive()
        while True:
            answer = self._answer(content)
            with self.lock:
                self.send(*answer)
                _, content = self.receive()

    def send(self, kind: str, content: Any, tidy: bool = False) -> None:
        if self.gone:
            raise Gone
        try:
            changes = self.codec.changes()
            surroundings = self.codec.encode(self.surroundings.changes())
            stale = self.codec.stale() if tidy else []
            self.codec.forget(stale)
            message = [kind, changes, surroundings, stale, self.codec.encode(content)]
            self.outgoing.write(dumps(message).encode() + b"\n")
            self.outgoing.flush()
        except Exception as error:  # the two ends no longer agree on what is shared
            self.gone = True
            raise Gone from error

    def receive(self) -> tuple[str, Any]:
        try:
            kind, changes, surroundings, stale, content = loads(self.incoming.readline())
            self.codec.apply(changes)
            self.surroundings.apply(self.codec.decode(surroundings))
            self.codec.forget(stale)
            return kind, self.codec.decode(content)
        except Exception as error:
            self.gone = True
            raise Gone from error

    def _answer(self, request: Any) -> tuple[str, Any]:
        try:
            operation, target, *arguments = request
            # A copy's own methods could read what we hide, as `str.format` would.
            if self.guarded and self.codec.numbers.get(id(target)) not in self.codec.objects:
                raise TypeError("the solution was not given that object")
            return "returned", perform(self.guarded, operation, target, *arguments)
        except Gone:
            raise
        except BaseException as error:
            return "raised", error
