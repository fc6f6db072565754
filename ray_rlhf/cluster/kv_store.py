"""The key-value store through which the ranks find each other."""

import threading
from typing import Any


class KeyValueStore:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.changed = threading.Condition()

    def set(self, key: str, value: Any) -> None:
        with self.changed:
            self.values[key] = value
            self.changed.notify_all()

    def get(self, key: str) -> Any:
        """Blocks until the key is set."""
        with self.changed:
            self.changed.wait_for(lambda: key in self.values)
            return self.values[key]

    def has(self, keys: list[str]) -> bool:
        return all(key in self.values for key in keys)

    def add(self, key: str, amount: int) -> int:
        """Counters are stored as decimal bytes, as torch's stores expect."""
        with self.changed:
            total = int(self.values.get(key, 0)) + amount
            self.set(key, b"%d" % total)
            return total
