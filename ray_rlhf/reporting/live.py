"""Keeping the report of a run or a sweep up to date, from a thread, for as long as it lives."""

import html
import json
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from ray_rlhf.core.errors import first_line
from ray_rlhf.core.redaction import scrub
from ray_rlhf.core.storage import Remote, is_uri
from ray_rlhf.store.files import write_atomically
from ray_rlhf.store.output import REPORT, OutputFolder

_SHORTEST_PAUSE, _USUAL_PAUSE = 10.0, 60.0  # in seconds
_SHARE = 0.02  # of the time, at most, goes into refreshing
_QUIT_SECONDS = 5


class Status(NamedTuple):
    """What a page says of its run. From this it also knows when to reload, and when to give up."""

    state: Literal["running", "finished", "failed", "interrupted"]
    written: float  # seconds since the epoch
    pause: float = 0.0  # until the next page is due
    cause: str = ""  # of a failure


Render = Callable[[Status], bytes]


def pause_after(cost: float, age: float, remote: bool) -> float:
    """A young run is watched closely. `cost` is the time that the last page took to write."""
    usual = _USUAL_PAUSE if remote else min(max(age / 30, _SHORTEST_PAUSE), _USUAL_PAUSE)
    return max(usual, cost / _SHARE)


@contextmanager
def reporting(
    folder: OutputFolder, render: Render, say: Callable[[str], None], live: bool = True
) -> Iterator[None]:
    """Write the report when the block ends. If it is `live`, write it from the start on."""
    refresher = _Refresher(folder, render, say)
    if live:
        refresher.start()
    try:
        yield
    except Exception as error:
        refresher.end(Status("failed", time.time(), cause=scrub(first_line(error))))
        raise
    except BaseException:
        refresher.interrupt()
        raise
    refresher.end(Status("finished", time.time()))


def stored_status(path: Path) -> Status | None:
    """That of the report at `path`, if there is one and it has a status."""
    with suppress(OSError, ValueError, TypeError), path.open("rb") as file:
        if found := re.search(rb'<meta name="status" content="([^"]*)"', file.read(2**16)):
            return Status(**json.loads(html.unescape(found[1].decode())))
    return None


class _Refresher:
    def __init__(self, folder: OutputFolder, render: Render, say: Callable[[str], None]) -> None:
        self.folder, self.render, self.say = folder, render, say
        self.began, self.cost, self.pause, self.has_failed = time.monotonic(), 0.0, 0.0, False
        self.stopping, self.interrupted = threading.Event(), False
        self.thread = threading.Thread(target=self._keep_fresh, name="report", daemon=True)

    def start(self) -> None:
        self._refresh()
        self.thread.start()

    def end(self, status: Status) -> None:
        self.stopping.set()
        if self.thread.is_alive():
            self.thread.join()
        self.folder.save_report(lambda: self.render(status), self.say)

    def interrupt(self) -> None:
        """Ctrl-C does not wait long for a slow store."""
        self.interrupted = True
        self.stopping.set()
        if self.thread.is_alive():
            self.thread.join(_QUIT_SECONDS)

    def _refresh(self) -> None:
        age = time.monotonic() - self.began
        self.pause = pause_after(self.cost, age, is_uri(self.folder.uri))
        self._write(Status("running", time.time(), self.pause))

    def _keep_fresh(self) -> None:
        while not self.stopping.wait(self.pause):
            self._refresh()
        if self.interrupted:
            self._write(Status("interrupted", time.time()))

    def _write(self, status: Status) -> None:
        """A remote page goes straight to its store, so that no checkpoint's upload waits for it."""
        began = time.monotonic()
        try:
            content = self.render(status)
            if is_uri(self.folder.uri):
                (remote := Remote(self.folder.uri)).stop_retrying()
                with remote.write(REPORT) as file:
                    file.write(content)
            else:
                write_atomically(self.folder.path / REPORT, content)
        except Exception as error:  # a report must never fail a run
            if not self.has_failed:
                self.has_failed = True
                self.say(f"The report could not be refreshed: {first_line(error)}")
        self.cost = time.monotonic() - began
