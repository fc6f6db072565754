"""`export`: a finished run as a standalone model or an adapter, in a folder or on the hub."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from ray_rlhf.config.paths import expanded
from ray_rlhf.core.errors import InputError, RunError, first_line
from ray_rlhf.core.fingerprint import fingerprint
from ray_rlhf.core.importing import import_libraries
from ray_rlhf.core.storage import is_uri
from ray_rlhf.core.waiting import waiting
from ray_rlhf.exporting.model_card import model_card, public_name
from ray_rlhf.store.bases import check_result_base
from ray_rlhf.store.finished import Run
from ray_rlhf.store.model_files import PROCESSOR_FILES, TOKENIZER_FILES

if TYPE_CHECKING:
    from ray_rlhf.models.loading.base import Base

_DTYPES = ("float32", "bfloat16", "float16")
_STAGING = ".partial-"
_MANIFEST = ".ray-rlhf-export.json"  # each file's hash, to recognise an earlier export
# An earlier model's files, which transformers would load instead of the new ones or with them.
_REPLACED = [
    *("model.safetensors", "model.safetensors.index.json", "model-*-of-?????.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*-of-?????.bin"),
    *("tf_model.h5", "flax_model.msgpack", "config.json", "generation_config.json", "Modelfile"),
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"),
    *(*TOKENIZER_FILES, *PROCESSOR_FILES, "additional_chat_templates/*"),
]


def export(
    run: Run,
    out: str,
    dtype: str,
    repository: str | None,
    allow_public: bool = False,
    adapter: bool = False,
) -> tuple[Path, str | None]:
    """The folder and, with a `repository`, its URL on the hub."""
    if is_uri(out):
        raise InputError(f"the export needs a folder, not the URI {out}")
    if dtype not in _DTYPES:
        raise InputError(f"dtype should be one of {', '.join(_DTYPES)}, not {dtype!r}")
    if adapter and (not run.config.lora or run.config.rewrites_base):
        why = "changed its base too" if run.config.lora else "trained no adapter"
        raise InputError(f"the run in {run.uri} {why}; export it without --adapter")
    folder = Path(expanded(out)).resolve()
    earlier = _earlier_export(folder)
    check_result_base(run)
    if repository:
        _check_name(repository)

    import_libraries()
    import torch

    from ray_rlhf.models.loading.base import merged_base
    from ray_rlhf.models.loading.pretrained import writing
    from ray_rlhf.reporting.library_logs import LibraryLogs

    with LibraryLogs().capturing():
        # Quantised as in training. Merged in float32, so that the sum is rounded only once.
        own = {"dtype": "float32"} if run.model.quantization == "none" else {}
        settings = run.model.model_copy(update=own)
        base = merged_base(settings, run.config.classifies, dtype=getattr(torch, dtype))
        with writing(f"to {folder}", InputError), waiting("Merging and writing the weights"):
            for leftover in folder.glob(f"{_STAGING}*/"):  # of an export that was killed
                shutil.rmtree(leftover)
            folder.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=_STAGING, dir=folder) as staging:
                _write(run, base, dtype, adapter, repository, Path(staging))
                _replace(folder, earlier, Path(staging))
        return folder, _push(folder, repository, allow_public) if repository else None


def _write(
    run: Run, base: "Base", dtype: str, adapter: bool, repository: str | None, folder: Path
) -> None:
    import torch

    from ray_rlhf.exporting.adapter import save_adapter
    from ray_rlhf.exporting.modelfile import MODELFILE, write_modelfile
    from ray_rlhf.exporting.template_defaults import write_defaults
    from ray_rlhf.exporting.usage import image_example, usage_example
    from ray_rlhf.models.loading.base_files import save_like_base

    model, tokenizer, base_name = base.model, base.tokenizer, public_name(run.model.name)
    seq2seq = model.config.is_encoder_decoder
    if adapter:  # PEFT finds a local base by its path, which is not for publishing
        named = base_name if repository else run.model.name
        save_adapter(run, base, named, getattr(torch, dtype), folder)
    else:
        save_like_base(model, tokenizer, run.model, folder)
    if dtype == "float16":
        _check_finite(folder)
    write_defaults(tokenizer, run.config.data, folder)
    if not (adapter or seq2seq or run.config.classifies):
        write_modelfile(run.config, tokenizer, model.generation_config.eos_token_id, folder)
    where = repository or ".", base_name if adapter else None
    usage, with_image = usage_example(run, base, *where), image_example(run, base, *where)
    card = model_card(run, seq2seq, usage, adapter, (folder / MODELFILE).exists(), with_image)
    (folder / "README.md").write_text(card, encoding="utf-8")


def _check_finite(folder: Path) -> None:
    from safetensors import safe_open

    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names = file.keys()
        for name in names:
            with safe_open(path, "pt") as file:  # anew, so that only one tensor is in memory
                if file.get_tensor(name).isinf().any():
                    raise InputError(f"{name} overflows float16; export in bfloat16 or float32")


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
