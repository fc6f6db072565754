"""Reading and writing YAML 1.2."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import yaml as pyyaml
from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.composer import Composer, MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.input_limits import CONFIG_SIZE, CONFIG_VALUES, NESTING

_STORED = b"# The settings of this ray-rlhf run"
_TAG = "tag:yaml.org,2002:"
_TYPED = ("null", "bool", "int", "float")
_TEXT = ("str", "timestamp", "value", "merge")  # YAML 1.2 has no dates, and `=` is only text
_LISTS = ("seq", "python/tuple")  # trlx dumps an optimiser's betas as a tuple


def read_document(path: Path) -> bytes:
    """The file's bytes, or enough of them for a `Reader` to refuse it."""
    with path.open("rb") as file:
        start = file.read(CONFIG_SIZE.most + 1)
        return start + file.read() if start.startswith(_STORED) else start


class _CountingComposer(Composer):
    """Parsing is slow, so this ends it at the first value too many."""

    reader: "Reader"
    values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.values += index is not None  # it is None for a key
        self.reader.most_values.check(self.values, self.reader.origin)
        return super().compose_node(parent, index)


class Reader:
    """Turns one document into dictionaries, lists and scalars. Each alias becomes a copy.

    A subclass knows the document's schema, and says where text is expected.
    """

    unique_keys = True

    def __init__(self, origin: object) -> None:
        self.origin = origin
        self.most_values, self.most_text = CONFIG_VALUES, CONFIG_SIZE
        self._values = self._text = 0  # an alias counts as all that it stands for
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.max_depth = NESTING.most
        self._yaml.Composer = _CountingComposer
        self._yaml.composer.reader = self
        self._yaml.composer.warn_double_anchors = False

    def settings(self, content: bytes) -> dict[str, Any]:
        if content.startswith(_STORED):  # settings from Python may be larger, and a run must open
            self.most_values = replace(CONFIG_VALUES, most=CONFIG_VALUES.most + len(content))
            self.most_text = replace(CONFIG_SIZE, most=CONFIG_SIZE.most + 100 * len(content))
        raw = self.parse(content)
        if raw is None:
            raise InputError(f"{self.origin} is empty")
        if not isinstance(raw, dict):
            raise InputError(f"{self.origin} should hold settings, as `key: value` lines")
        return raw

    def parse(self, text: str | bytes, dotted: str = "") -> Any:
        """`dotted` names the setting that the whole text is the value of."""
        self.most_text.check(len(text), self.origin)
        try:
            root = self._yaml.compose(text)
        except MaxDepthExceededError:
            raise NESTING.error(self.origin) from None
        except MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            problem = f"{error.context}, {error.problem}" if error.context else error.problem
            raise InputError(f"{self.origin}{line}: not valid YAML: {problem}") from None
        except YAMLError:
            raise InputError(f"{self.origin} is not UTF-8 text") from None
        except (AssertionError, ValueError) as error:  # an unknown version, or a wrong escape
            raise InputError(f"{self.origin}: not valid YAML: {first_line(error)}") from None
        return None if root is None else self._value(root, dotted, 0)

    def scalar(self, node: ScalarNode, dotted: str) -> Any:
        """The value of the setting `dotted`."""
        return self.typed(node)

    def key(self, node: ScalarNode, parent: str) -> Any:
        return node.value

    def typed(self, node: ScalarNode) -> Any:
        """What the scalar is by its spelling alone."""
        if _kind(node) in _TEXT or re.fullmatch(r"[-+._]+", node.value):  # as `-_`, with no digit
            return node.value
        try:
            return self._yaml.constructor.construct_object(node)
        except (LookupError, ValueError):
            self._refuse(node, f"'{node.value:.40}' is no {_kind(node)}; put it in quotes")

    def _value(self, node: Node, dotted: str, depth: int) -> Any:
        self._values += 1
        self._text += len(dotted) + (len(node.value) if isinstance(node, ScalarNode) else 0)
        what = f"{self.origin}, with its aliases and dotted names written out,"
        NESTING.check(depth, what)
        self.most_values.check(self._values, what)
        self.most_text.check(self._text, what)
        if isinstance(node, MappingNode) and _kind(node) == "map":
            return self._mapping(node, dotted, depth)
        if isinstance(node, SequenceNode) and _kind(node) in _LISTS:
            items = enumerate(node.value)
            return [self._value(item, _join(dotted, index), depth + 1) for index, item in items]
        if isinstance(node, ScalarNode) and _kind(node) in (*_TYPED, *_TEXT):
            # JSON escapes a character such as an emoji as two surrogates.
            halves = node.value.encode("utf-16", "surrogatepass")
            node.value = halves.decode("utf-16", "surrogatepass")
            return self.scalar(node, dotted)
        self._refuse(node, f"the tag {node.tag} is not supported")

    def _mapping(self, node: MappingNode, dotted: str, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                self._refuse(key, "a key should be a name; put text with braces in quotes")
            if _kind(key) == "merge":
                for group in value.value if isinstance(value, SequenceNode) else [value]:
                    if not isinstance(group, MappingNode):
                        self._refuse(key, "`<<` should be given groups of settings")
                    inherited = self._value(group, dotted, depth + 1) | inherited
                continue
            name = self.key(key, dotted)
            if name in own and self.unique_keys:
                self._refuse(key, f"'{key.value}' is set twice")
            own[name] = self._value(value, _join(dotted, key.value), depth + 1)
        return inherited | own

    def _refuse(self, node: Node, problem: str) -> NoReturn:
        line = node.start_mark.line + 1
        raise InputError(f"{self.origin}, line {line}: not valid YAML: {problem}") from None


def _kind(node: Node) -> str:
    return str(node.tag).removeprefix(_TAG)


def _join(dotted: str, key: object) -> str:
    return f"{dotted}.{key}" if dotted else str(key)


class _Writer(pyyaml.SafeDumper):
    """PyYAML quotes the text that YAML 1.1 would misread. This also quotes what 1.2 would."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> pyyaml.ScalarNode:
        style = None
        if not text.isprintable():  # the versions differ on what a line break is
            style = '"'
        elif re.match(r"[-+.]*[\d_]", text):
            style = "'"
        return self.represent_scalar(f"{_TAG}str", text, style)


_Writer.add_representer(str, _Writer.represent_text)


def to_yaml(settings: dict[str, Any]) -> str:
    """Text that reads back the same in YAML 1.2 and in 1.1, which most Python programs read."""
    return pyyaml.dump(settings, Dumper=_Writer, sort_keys=False, allow_unicode=True)
