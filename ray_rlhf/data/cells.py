"""A row's cells, found by name and read as text, messages or a number."""

import json
import math
import re
from contextlib import suppress
from typing import Any, NoReturn

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.images import Image
from ray_rlhf.core.input_limits import ROW_TEXT, SCORE, OverLimit
from ray_rlhf.core.records import Messages
from ray_rlhf.data.files import SourceRow
from ray_rlhf.data.image_cells import read_image
from ray_rlhf.text import conversation
from ray_rlhf.text.image_marks import mark
from ray_rlhf.text.literals import read_literal

EMPTY_PART = "\ue000image\ue000"  # stands for a content part whose image is in a column
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*(['"])(role|from|content|value)\1\s*:""")
_THOUSANDS = re.compile(r"(?<=\d)(,(?=[\d,]+\.)|\.(?=[\d.]+,)|\s(?=\d{3}))")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


class Cells:
    """Typed access to one row's columns. A wrong value raises an error that names the row."""

    def __init__(self, row: SourceRow, renamed: dict[str, str]) -> None:
        self.row, self.size = row, 0
        self.read: set[str] = set()
        self.images: dict[str, Image] = {}  # those read so far, by key
        self.values = row.values | {
            plain: value
            for name, value in row.values.items()
            if (plain := str(name).strip().lower()) not in row.values
        }
        self.values |= {
            ours: self.get(theirs, "which data.columns names") for ours, theirs in renamed.items()
        }
        self.columns = dict(self.values)  # as rewards get them; `alias` changes only `values`

    def alias(self, name: str, value: Any, source: str) -> None:
        """Give the row a column that is made from another one."""
        self.read.add(source)
        self.values[name] = value

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def is_empty(self, name: str) -> bool:
        """Whether the cell is blank or an empty list, however the file spells that."""
        value = self.values[name]
        if isinstance(value, str):
            return value.strip() in ("", "[]")
        if isinstance(value, list | tuple):
            return all(part is None for part in value)
        return isinstance(value, float) and math.isnan(value)

    def get(self, name: str, why: str = "which its format needs") -> Any:
        for key in (name, name.lower()):
            if key in self.values:
                self.read.add(key)
                return self.values[key]
        self.refuse(f"no column '{name}', {why} (it has {self.names})")

    @property
    def unread(self) -> list[str]:
        names = map(str, self.row.values)
        return [name for name in names if self.read.isdisjoint((name, name.strip().lower()))]

    @property
    def names(self) -> str:
        listed = (f"{n}{' (null)' if v is None else ''}" for n, v in self.row.values.items())
        return f"{', '.join(listed):.300}"

    def text(self, name: str, why: str = "which its format needs") -> str:
        value = self.get(name, why)
        if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
            self.refuse(f"'{name}' should be text, not {value!r:.80}")
        return self._counted(str(value))

    def content(self, name: str) -> str | Messages:
        """Text, or messages where the cell is a list of them or a Human/Assistant transcript."""
        value = self.get(name)
        if isinstance(value, dict) and value.keys() & {"role", "from"}:
            return self._normalized([self.structure(name)])
        if isinstance(value, list) or (
            isinstance(value, str) and self._holds_messages(name, value)
        ):
            return self.messages(name)
        text = self.text(name)
        if not (text.lstrip().startswith("Human:") and "\n\nAssistant:" in text):
            return text
        _, *parts = _SPEAKER.split(text)
        turns = zip(parts[::2], parts[1::2], strict=True)
        return [
            {"role": conversation.ROLES[speaker.lower()], "content": said}
            for speaker, said in turns
        ]

    def messages(self, name: str) -> Messages:
        value = self.structure(name)
        if not isinstance(value, list):
            self.refuse(f"'{name}' should be a list of messages, not {value!r:.80}")
        return self._normalized(value)

    def image(self, value: Any, where: str = " in a message") -> str:
        """Read an image, and return the mark for it."""
        if value is None:
            return EMPTY_PART
        image = read_image(value, self.row.folder, f"{self.row.origin}: an image{where}")
        self.images[image.key] = image
        return mark(image)

    def template_arguments(self) -> dict[str, Any]:
        """The row's own arguments for the chat template, with its tool schemas as `tools`."""
        arguments: dict[str, Any] = {}
        if self.has("chat_template_kwargs") and (given := self.structure("chat_template_kwargs")):
            if not isinstance(given, dict):
                self.refuse(f"'chat_template_kwargs' should be a JSON object, not {given!r:.80}")
            arguments |= given
        if self.has("enable_thinking") and self.values["enable_thinking"] != "":  # verl's column
            arguments["enable_thinking"] = str(self.get("enable_thinking")).lower() in ("true", "1")
        for name in filter(self.has, ("tools", "functions")):
            given = self.structure(name)
            if tools := conversation.tool_schemas(given, f"{self.row.origin}: '{name}'"):
                arguments["tools"] = tools
            elif given:  # a column of that name which holds something else
                self.read.discard(name)
        if arguments:
            self._counted(_all_text(arguments))
        return arguments

    def structure(self, name: str) -> Any:
        """The cell's list or mapping. In a CSV file it is JSON, or Python's repr from pandas."""
        value = self.get(name)
        if isinstance(value, str):
            self._check_size(len(value))
            with_commas = re.sub(r"\}\n\s*\{", "}, {", value)  # NumPy omits them
            return read_literal(value, f"{self.row.origin}: '{name}'", with_commas)
        return conversation.without_nulls(value) if self.row.columnar else value

    def number(self, name: str) -> float:
        value = given = self.get(name)
        if isinstance(value, str):
            if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", value.strip()):
                self.refuse(f"the comma in '{name}', {value}, may mark thousands or decimals")
            value = _THOUSANDS.sub("", value).replace(",", ".").replace("\N{MINUS SIGN}", "-")
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(number := float(value)):
                SCORE.check(abs(number), f"{self.row.origin}: '{name}', {number:g},")
                return number
        self.refuse(f"'{name}' should be a finite number, not {given!r:.80}")

    def document(self, name: str) -> str:
        """A document's text. It may be longer than other text, since it is split into chunks."""
        value = self.get(name)
        return self._valid(value) if isinstance(value, str) else self.text(name)

    def refuse(self, reason: str) -> NoReturn:
        raise InputError(f"{self.row.origin}: {reason}")

    def _holds_messages(self, name: str, text: str) -> bool:
        """Whether the text is a list of messages, which must not be trained on as source text."""
        if not text.lstrip().startswith("["):
            return False
        try:
            value = self.structure(name)
        except OverLimit:
            if _MESSAGES_AS_TEXT.match(text):
                raise
            return False  # as text, it may hold any brackets
        if isinstance(value, str) and _MESSAGES_AS_TEXT.match(text):
            self.refuse(
                f"'{name}' looks like a list of messages, but is neither JSON nor a Python "
                "literal; save the data as JSON Lines or Parquet"
            )
        return _are_messages(value)

    def _normalized(self, given: list[Any]) -> Messages:
        try:
            messages = conversation.normalize(given, self.image)
        except (conversation.Malformed, OverLimit) as error:
            self.refuse(str(error))
        for message in messages:
            self._counted(message["content"] if len(message) == 2 else _all_text(message))
        return messages

    def _counted(self, text: str) -> str:
        self.size += len(text)
        self._check_size(self.size)
        return self._valid(text)

    def _valid(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError:
            self.refuse("the text is not valid Unicode; it holds half of a character")
        return text

    def _check_size(self, size: int) -> None:
        if size > ROW_TEXT.most:
            raise ROW_TEXT.error(f"{self.row.origin}: the row")


def _all_text(message: dict[str, Any]) -> str:
    return json.dumps(message, ensure_ascii=False, default=str, skipkeys=True)


def _are_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    keys = set(first) if isinstance(first, dict) else set()
    return keys >= {"role", "content"} or keys >= {"from", "value"}
