"""The small files beside a model's weights: finding them, copying them and editing their JSON."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

from ray_rlhf.core.storage import local_path
from ray_rlhf.store.hub import downloaded, is_hub_id

TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "tekken.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.jinja", "chat_template.json"),
)
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
LICENCE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "USE_POLICY.md")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(?:\s+import\s+)?(\w+)", re.MULTILINE)


class ModelFiles(NamedTuple):
    """A model's folder, URI or hub repository.

    Files are asked for by name. A folder may hold private ones too, and a mirror may list none.
    """

    name: str
    revision: str | None = None

    def find(self, file: str) -> Path | None:
        if is_hub_id(self.name):
            return downloaded(self.name, file, self.revision)
        path = Path(local_path(self.name), file)
        return path if path.is_file() else None

    def copy(self, files: Iterable[str], folder: Path) -> None:
        """Copy those that it has, with the code that they name in an `auto_map`."""
        wanted = list(dict.fromkeys(files))
        source = self._replace(name=local_path(self.name))  # a URI is listed only once
        for file in wanted:  # the list grows
            if path := source.find(file):
                shutil.copyfile(path, folder / file)
                wanted += sorted({f"{module}.py" for module in _modules(folder / file)} - {*wanted})


def read_json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    return json.loads(file.read_bytes()) if file.is_file() else {}


@contextmanager
def editing(file: Path) -> Iterator[dict[str, Any]]:
    """The file's JSON object. It is written only if the block changes it."""
    before = read_json(file)
    yield (content := deepcopy(before))
    if content != before:
        file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _modules(file: Path) -> list[str]:
    """The modules of the same folder that a config names, or that a module imports."""
    if file.suffix == ".py":
        return _RELATIVE_IMPORT.findall(file.read_text(encoding="utf-8"))
    if file.name.endswith("config.json"):
        return re.findall(r'"(\w+)\.\w+"', json.dumps(read_json(file).get("auto_map")))
    return []
