"""`export`: a finished run as a standalone transformers model, in a folder or on the hub."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ray_rlhf.config.paths import expanded
from ray_rlhf.core.errors import InputError, RunError, first_line
from ray_rlhf.core.fingerprint import fingerprint
from ray_rlhf.core.importing import import_libraries
from ray_rlhf.core.storage import is_uri
from ray_rlhf.core.waiting import waiting
from ray_rlhf.reporting.model_card import model_card
from ray_rlhf.store.bases import check_result_base
from ray_rlhf.store.finished import Run

_STAGING = ".partial-"
_MANIFEST = ".ray-rlhf-export.json"  # each file's hash, to recognise an earlier export
# An earlier model's files, which transformers would load instead of the new ones or with them.
_REPLACED = [
    *("model.safetensors", "model.safetensors.index.json", "model-*-of-?????.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*-of-?????.bin"),
    *("tf_model.h5", "flax_model.msgpack", "generation_config.json"),
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"),
    *("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
    "additional_chat_templates/*",
]


def export(
    run: Run, out: str, dtype: str, repository: str | None, allow_public: bool = False
) -> tuple[Path, str | None]:
    """The folder and, with a `repository`, its URL on the hub."""
    if is_uri(out):
        raise InputError(f"the export needs a folder, not the URI {out}")
    folder = Path(expanded(out)).resolve()
    earlier = _earlier_export(folder)
    check_result_base(run)
    if repository:
        _check_name(repository)

    import_libraries()
    import torch

    from ray_rlhf.models.loading.base import merged_base
    from ray_rlhf.models.loading.pretrained import save_model, writing
    from ray_rlhf.reporting.library_logs import LibraryLogs

    with LibraryLogs().capturing():
        # Quantised as in training. Merged in float32, so that the sum is rounded only once.
        own = {"dtype": "float32"} if run.model.quantization == "none" else {}
        settings = run.model.model_copy(update=own)
        base = merged_base(settings, run.config.classifies, dtype=getattr(torch, dtype))
        model = base.model
        with writing(f"to {folder}", InputError), waiting("Merging and writing the weights"):
            for leftover in folder.glob(f"{_STAGING}*/"):  # of an export that was killed
                shutil.rmtree(leftover)
            folder.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=_STAGING, dir=folder) as staging:
                save_model(model, staging)
                base.tokenizer.save_pretrained(staging)
                readme = model_card(run, model.config.is_encoder_decoder)
                Path(staging, "README.md").write_text(readme, encoding="utf-8")
                _replace(folder, earlier, Path(staging))
        return folder, _push(folder, repository, allow_public) if repository else None


def _earlier_export(folder: Path) -> list[Path]:
    """The folder's files. Raises unless an export wrote them all and nothing has changed them."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder")
    hashes = {}
    with suppress(OSError, ValueError, TypeError):
        hashes = dict(json.loads((folder / _MANIFEST).read_bytes()))
    present = sorted(set(folder.iterdir()) - set(folder.glob(f"{_STAGING}*/")))
    for path in present:
        ours = path.name in hashes and path.is_file() and fingerprint([path]) == hashes[path.name]
        if not ours and path.name != _MANIFEST:
            raise InputError(
                f"{folder} holds {path.name}, which is not as an export left it; "
                "choose a new or an empty folder"
            )
    return present


def _replace(folder: Path, earlier: list[Path], staging: Path) -> None:
    files = list(staging.iterdir())
    hashes = {path.name: fingerprint([path]) for path in files if path.is_file()}
    for path in earlier:
        path.unlink()
    (folder / _MANIFEST).write_text(json.dumps(hashes, indent=2), encoding="utf-8")
    for path in files:
        path.rename(folder / path.name)


def _check_name(repository: str) -> None:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repository)
    except ValueError as error:
        raise InputError(f"--push: {first_line(error)}") from None


@waiting("Uploading the model")
def _push(folder: Path, repository: str, allow_public: bool) -> str:
    from huggingface_hub import HfApi

    hub = HfApi()
    try:
        url = hub.create_repo(repository, private=True, exist_ok=True)
        # An existing repository keeps its visibility, whatever was asked for.
        if not (allow_public or hub.model_info(url.repo_id).private):
            raise InputError(
                f"the export is in {folder}, but was not pushed, as {url.repo_id} is public; add "
                "--allow-public to publish it"
            )
        hub.upload_folder(
            repo_id=url.repo_id,
            folder_path=folder,
            ignore_patterns=[_MANIFEST],
            delete_patterns=_REPLACED,
            commit_message="Upload a model trained with ray-rlhf",
        )
    except InputError:
        raise
    except Exception as error:  # the hub's own errors, and those of whichever HTTP client it has
        raise RunError(
            f"the export is in {folder}, but pushing it to {repository} failed: "
            f"{first_line(error)}. `hf auth login` stores a token that may write"
        ) from None
    return str(url)
