"""A finished run as a standalone transformers model, in a folder and perhaps on the hub."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ray_rlhf.config.paths import expanded
from ray_rlhf.config.runs import Run
from ray_rlhf.errors import InputError, RunError, first_line
from ray_rlhf.places import is_address
from ray_rlhf.reporting.card import model_card

_MANIFEST = ".ray-rlhf-export.json"  # each file's hash, by which an earlier export is known


def export(run: Run, out: str, dtype: str, repository: str | None) -> tuple[Path, str | None]:
    """The folder and, with a `repository`, its address on the hub."""
    if is_address(out):
        raise InputError(f"the export needs a folder, not the address {out}")
    folder = Path(expanded(out)).resolve()
    earlier = _earlier_export(folder)
    if repository:
        _check_name(repository)

    import torch

    from ray_rlhf.models.base import load_base
    from ray_rlhf.models.loading import save_model
    from ray_rlhf.reporting.chatter import Chatter

    with Chatter().capturing():
        # Quantised as in training. Merged in float32, so that the sum is rounded only once.
        own = {"dtype": "float32"} if run.model.quantization == "none" else {}
        base = load_base(run.model.model_copy(update=own), run.config.classifies)
        model = base.merged(torch.float32).to(getattr(torch, dtype))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
                save_model(model, staging)
                base.tokenizer.save_pretrained(staging)
                card = model_card(run, model.config.is_encoder_decoder)
                Path(staging, "README.md").write_text(card, encoding="utf-8")
                _replace(folder, earlier, Path(staging))
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {first_line(error)}") from None
        return folder, _push(folder, repository) if repository else None


def _earlier_export(folder: Path) -> list[Path]:
    """What is in the folder, provided that an export wrote all of it and nothing has changed it."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder")
    hashes = {}
    with suppress(OSError, ValueError, TypeError):
        hashes = dict(json.loads((folder / _MANIFEST).read_bytes()))
    present = sorted(folder.iterdir())
    for path in present:
        ours = path.name in hashes and path.is_file() and _hash(path) == hashes[path.name]
        if not ours and path.name != _MANIFEST:
            raise InputError(
                f"{folder} holds {path.name}, which is not as an export left it; "
                "choose a new or an empty folder"
            )
    return present


def _replace(folder: Path, earlier: list[Path], staging: Path) -> None:
    files = list(staging.iterdir())
    hashes = {path.name: _hash(path) for path in files if path.is_file()}
    for path in earlier:
        path.unlink()
    (folder / _MANIFEST).write_text(json.dumps(hashes, indent=2), encoding="utf-8")
    for path in files:
        path.rename(folder / path.name)


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _check_name(repository: str) -> None:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repository)
    except ValueError as error:
        raise InputError(f"--push: {first_line(error)}") from None


def _push(folder: Path, repository: str) -> str:
    from huggingface_hub import HfApi

    hub = HfApi()
    try:
        address = hub.create_repo(repository, private=True, exist_ok=True)
        hub.upload_folder(
            repo_id=address.repo_id,
            folder_path=folder,
            ignore_patterns=[_MANIFEST],
            commit_message="Upload a model trained with ray-rlhf",
        )
    except Exception as error:  # the hub's own errors, and those of whichever HTTP client it has
        raise RunError(
            f"the export is in {folder}, but pushing it to {repository} failed: "
            f"{first_line(error)}. `hf auth login` stores a token that may write"
        ) from None
    return str(address)
