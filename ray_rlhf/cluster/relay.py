"""An actor on the driver's node, through which the workers reach the driver and each other."""

import queue
import threading
from pathlib import Path
from typing import Any

import ray

from ray_rlhf import heap
from ray_rlhf.cluster import trainer
from ray_rlhf.cluster.process import Seat
from ray_rlhf.data.spool import read_lines
from ray_rlhf.errors import Lost, RunError, first_line
from ray_rlhf.records import Order

_ANSWER_SECONDS = 60


class Question:
    """What next? It follows the learner's news, so the driver answers knowing all of them."""


class Relay:
    """Its methods run in threads. `ray.train.report` may block for seconds, so it is not used."""

    def __init__(self, seat: Seat, logs: Path) -> None:
        seat.take(logs)
        heap.return_large_blocks()
        self.news: queue.Queue[Any] = queue.Queue()
        self.orders: queue.Queue[Order] = queue.Queue()
        self.board: dict[str, Any] = {}
        self.posted = threading.Condition()
        self.learners: list[Any] = []
        self.aborted = False

    def fit(self, *arguments: Any) -> None:
        try:
            trainer.fit(*arguments)
        except Exception as error:  # the ranks report their own faults, so one of them has died
            print(error, flush=True)
            self.put(Lost("a learner rank died"))

    def enrol(self, learner: Any, ranks: int) -> None:
        self.learners.append(learner)
        if len(self.learners) == ranks:
            self.post("enrolled", True)
        if self.aborted:
            self.abort()

    def abort(self) -> None:
        """`fit` cannot be cancelled, but it returns Train's resources once the ranks are dead."""
        self.aborted = True
        for learner in self.learners:
            ray.kill(learner)

    def crashed(self, rank: int, report: str) -> None:
        """When a rank dies, the others fail in their next exchange with it."""
        try:
            ray.get([one.__ray_ready__.remote() for one in self.learners], timeout=_ANSWER_SECONDS)
        except ray.exceptions.RayError as error:
            print(first_line(error), flush=True)
            self.put(Lost("a learner rank died"))
        else:
            self.put(RunError(f"learner-{rank} failed:\n{report}"))

    def put(self, item: Any) -> None:
        self.news.put(item)

    def take(self, seconds: float) -> Any:
        """The next item, or None if there is none for so long."""
        try:
            return self.news.get(timeout=seconds)
        except queue.Empty:
            return None

    def ask(self) -> Order:
        self.put(Question())
        return self.orders.get()

    def answer(self, order: Order) -> None:
        self.orders.put(order)

    def post(self, key: str, value: Any, replaces: str = "") -> None:
        with self.posted:
            self.board.pop(replaces, None)
            self.board[key] = value
            self.posted.notify_all()

    def wait_for(self, key: str) -> Any:
        with self.posted:
            self.posted.wait_for(lambda: key in self.board)
            return self.board[key]

    def has(self, keys: list[str]) -> bool:
        return all(key in self.board for key in keys)

    def add(self, key: str, amount: int) -> int:
        with self.posted:
            total = int(self.board.get(key, 0)) + amount
            self.post(key, b"%d" % total)
            return total

    def read_lines(self, path: Path, offsets: list[int]) -> list[bytes]:
        return read_lines(path, offsets)

    def read(self, path: Path, offset: int, size: int) -> bytes:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)
