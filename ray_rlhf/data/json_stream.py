"""Reading a JSON document a row at a time, so that only each row has to be within the limits."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.input_limits import ROW_SIZE
from ray_rlhf.text.literals import first_json

_SPACE = re.compile(r"\s*")
_WINDOW = 2**13  # characters. A value that does not end within it is tried in a larger one
_LONGEST_WORD = 16  # an error this near a window's end may be only a cut `-Infinity` or escape


class NotJson(InputError):
    def __init__(self, name: object, line: int, error: ValueError | str) -> None:
        """`line` is the one on which the parser began."""
        if isinstance(error, json.JSONDecodeError):
            line, error = line + error.lineno - 1, error.msg
        super().__init__(
            f"{name}, line {line}: not JSON ({error!s:.80}); "
            "expected an object on each line, or one list of objects"
        )


class JsonStream:
    def __init__(self, file: IO[str], name: object) -> None:
        self.file, self.name = file, name
        self.text, self.at = "", 0  # what has been read, and how much of it is used
        self.line = 1

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end of the file."""
        while ahead := self.text[self.at : self.at + 1] or self._ahead(1):
            if not ahead.isspace():
                break
            space = _SPACE.match(self.text, self.at)
            assert space
            self._skip(space.end() - self.at)
        return ahead

    def value(self) -> Any:
        self.peek()
        what, size = f"{self.name}, line {self.line}: the row", _WINDOW
        while True:
            text = self._ahead(size)
            try:
                value, end = first_json(text, what)
                if len(text) < size or end < size - _LONGEST_WORD:
                    self._skip(end)
                    return value
            except json.JSONDecodeError as error:
                cut = error.pos > size - _LONGEST_WORD or error.msg.startswith("Unterminated")
                if len(text) < size or not cut:
                    raise NotJson(self.name, self.line, error) from None
            except ValueError as error:
                raise NotJson(self.name, self.line, error) from None
            if size > ROW_SIZE.most:
                raise ROW_SIZE.error(what)
            size = min(8 * size, ROW_SIZE.most + _LONGEST_WORD + 1)

    def items(self) -> Iterator[Any]:
        """Those of the list that comes next."""
        return (self.value() for _ in self._members("[", "]"))

    def keys(self) -> Iterator[str]:
        """Those of the object that comes next. The caller reads each one's value."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                raise NotJson(self.name, self.line, "Expecting a key")
            key = self.value()
            self._expect(":")
            yield key

    def finish(self) -> None:
        if self.peek():
            raise NotJson(self.name, self.line, "Extra data")

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self._skip(1)
                yield
        self._expect(closing)

    def _expect(self, character: str) -> None:
        if self.peek() != character:
            raise NotJson(self.name, self.line, f"Expecting '{character}'")
        self._skip(1)

    def _ahead(self, size: int) -> str:
        missing = self.at + size - len(self.text)
        if missing > 0 and (more := self.file.read(missing + 16 * _WINDOW)):
            self.text, self.at = self.text[self.at :] + more, 0
        return self.text[self.at : self.at + size]

    def _skip(self, size: int) -> None:
        self.line += self.text.count("\n", self.at, self.at + size)
        self.at += size
