"""Finding a pretrained model's or an adapter's files, in a folder or on the hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from transformers.utils import cached_file

from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.internals.transformers import has_file
from ray_rlhf.core.storage import is_uri, local_path
from ray_rlhf.store.finished import HEADS

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    """Report a failure to fetch or read `name` as bad input."""
    try:
        yield
    except (ImportError, OSError, ValueError, SafetensorError) as error:
        known = is_uri(name) or Path(name).exists()
        where = "folder" if known else "no such folder, so taken as a hub id"
        raise InputError(f"cannot load {what} {name} ({where}): {first_line(error)}") from None


def adapter_folder(source: str, revision: str | None = None) -> Path:
    """The folder of an adapter that is given as a folder, a run's folder or a hub id."""
    folder = Path(local_path(source))
    if not folder.exists():
        with loading("the adapter", source):
            for name in (CONFIG, WEIGHTS, HEADS):  # one by one, since a mirror may list no files
                if has_file(source, name, "", revision):
                    folder = Path(cached_file(source, name, revision=revision)).parent
    if (folder / "adapter" / CONFIG).exists():
        return folder / "adapter"
    if (folder / "model" / "config.json").exists():
        raise InputError(f"{source} holds a whole model; give {folder / 'model'} as model.name")
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).exists():
            raise InputError(f"{source} is neither an adapter nor a finished run: it has no {name}")
    return folder
