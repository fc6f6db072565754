"""Loading and saving pretrained models: safetensors only, remote code on request."""

import json
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import safe_open
from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation

from ray_rlhf.config.model import ModelSettings
from ray_rlhf.core import hardware
from ray_rlhf.core.errors import InputError, RunError, first_line
from ray_rlhf.core.importing import hide_module
from ray_rlhf.core.internals.transformers import opening_weights_with, tensors_as_stored
from ray_rlhf.core.storage import local_path
from ray_rlhf.core.tensor_files import safetensors_pieces
from ray_rlhf.core.waiting import waiting
from ray_rlhf.models import rope
from ray_rlhf.models.loading.classes import Kind, config_and_class, download_status
from ray_rlhf.models.loading.lazy import ChangedInPlace, LazyTensor, read
from ray_rlhf.models.quantization.formats import forget_format, stored_format
from ray_rlhf.models.quantization.unpacking import Unpacker
from ray_rlhf.store.pretrained import loading

_LARGEST_FILE = "50GB"  # as in transformers
_INDEX = "model.safetensors.index.json"
_building = threading.Lock()  # while it builds a model, transformers patches torch globally


class _LazyFile:
    """A safetensors file that gives its matrices as lazy tensors."""

    def __init__(self, path: str, **_: Any) -> None:
        self.path, self.file = path, safe_open(path, "pt")
        self.keys, self.__exit__ = self.file.keys, self.file.__exit__

    def get_slice(self, name: str) -> Tensor:
        mapped = self.file.get_tensor(name)  # none of its pages is read yet
        if mapped.dim() < 2:
            return mapped.clone()
        return LazyTensor(mapped, partial(_read_stored, self.path, name))


class _UnpackedFile(_LazyFile):
    """A file of a checkpoint that is stored quantised, as it would be in a plain one."""

    def __init__(self, unpacker: Callable[..., Unpacker], lazy: bool, path: str, **_: Any) -> None:
        super().__init__(path)
        paths, own = _paths_by_tensor(path), self.file.keys()
        paths |= dict.fromkeys(own, path)
        unpack = unpacker(paths, lambda name: _read_stored(paths[name], name, None))
        self.lazy, self.matrices = lazy, dict[str, Tensor]()
        used = set(filter(unpack.is_unused, own))
        for name in own:
            if found := unpack.plain(name, self.file.get_tensor(name)):
                plain_name, self.matrices[plain_name], others = found
                used.update([name, *others])
        self.keys = lambda: [*self.matrices, *(name for name in own if name not in used)]

    def get_slice(self, name: str) -> Tensor:
        tensor = self.matrices[name] if name in self.matrices else super().get_slice(name)
        return tensor if self.lazy else read(tensor)


def load_frozen(
    settings: ModelSettings, kind: Kind, lazy: bool
) -> tuple[hf.PreTrainedModel, list[str]]:
    """A frozen model in eval mode, and the names of the tensors that its checkpoint lacked.

    With `lazy`, its matrices are not read yet. A checkpoint that is stored quantised gives a
    plain model too.
    """
    name, dtype, trusted = settings.name, settings.dtype, settings.trust_remote_code
    config, auto_class = config_and_class(name, trusted, kind, settings.revision)
    opening = opening_weights_with(_LazyFile) if lazy else nullcontext()
    if stored := stored_format(config, name):
        forget_format(config)
        layers = load_skeleton(settings, kind).named_modules()
        transposed = {path.split(".")[-1] for path, own in layers if isinstance(own, hf.Conv1D)}
        how = stored, getattr(torch, dtype), stored.is_kept(settings), transposed
        opening = opening_weights_with(partial(_UnpackedFile, partial(Unpacker, *how), lazy))
    try:
        shown = waiting("Opening the model's files", status=partial(download_status, name))
        with shown, loading("the model", name), _building, opening:
            model, report = auto_class.from_pretrained(
                local_path(name),
                config=config,
                dtype=getattr(torch, dtype),
                use_safetensors=True,
                trust_remote_code=trusted,
                revision=settings.revision or "main",
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
    except ChangedInPlace:  # the model's own code edits its weights as it loads
        return load_frozen(settings, kind, lazy=False)
    _fuse_activations(model)
    rope.separate_rows(model)
    if hardware.device().type != "cpu":
        # cuDNN plans anew for each shape, and has been wrong with few KV heads.
        torch.backends.cuda.enable_cudnn_sdp(False)
    missing = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    return model.eval().requires_grad_(False), sorted(missing)


def load_skeleton(settings: ModelSettings, kind: Kind) -> hf.PreTrainedModel:
    """A model's modules and shapes, without weights."""
    name, trusted = settings.name, settings.trust_remote_code
    config, auto_class = config_and_class(name, trusted, kind, settings.revision)
    stored_format(config, name)  # which refuses one that cannot be read
    with loading(f"a {kind} from", name), _building, torch.device("meta"):
        return auto_class.from_config(config, trust_remote_code=trusted)


@contextmanager
def writing(what: str, kind: type[RunError] = RunError) -> Iterator[None]:
    """Report a failure to write, such as a full disk. The tokenizers' is a bare `Exception`."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, OSError) and "(os error" not in str(error):
            raise
        raise kind(f"cannot write {what}: {first_line(error)}") from None


def save_model(
    model: hf.PreTrainedModel, folder: Path | str, leave_out: Collection[str] = ()
) -> None:
    """As `save_pretrained` does, but a tensor at a time, so that the weights may be lazy."""
    with _building, hide_module("deepspeed"):  # which transformers would import; it is slow
        _save_configs(model, folder)
    tensors, reader = tensors_as_stored(model, leave_out), partial(read, pieces={})
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.numel() * tensor.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_LARGEST_FILE,
    )
    for file_name, names in split.filename_to_tensors.items():
        with Path(folder, file_name).open("wb") as file:
            file.writelines(safetensors_pieces({name: tensors[name] for name in names}, reader))
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        Path(folder, _INDEX).write_text(json.dumps(index, indent=2))


def _save_configs(model: hf.PreTrainedModel, folder: Path | str) -> None:
    """transformers loads generation configs that it refuses to save, so we write that file."""
    if not model.can_generate():
        model.save_pretrained(folder, state_dict={})
        return
    generation, model.generation_config = model.generation_config, hf.GenerationConfig()
    try:
        model.save_pretrained(folder, state_dict={})
    finally:
        model.generation_config = generation
    generation.to_json_file(Path(folder, "generation_config.json"))


def refuse_incomplete(name: str, model: hf.PreTrainedModel, missing: list[str]) -> None:
    if missing:
        raise InputError(
            f"{name} is not a complete {type(model).__name__}: it lacks {', '.join(missing[:3])}"
        )


def _paths_by_tensor(path: str) -> dict[str, str]:
    """The file of each tensor, if this file is one of a checkpoint's several."""
    index = Path(path).with_name(_INDEX)
    names = json.loads(index.read_bytes())["weight_map"] if index.exists() else {}
    if Path(path).name not in names.values():
        return {}
    return {tensor: str(index.with_name(name)) for tensor, name in names.items()}


def _read_stored(path: str, name: str, _: object) -> Tensor:
    """The file is mapped anew, so that the pages which are read go when the tensor does."""
    with loading("the weights", path), safe_open(path, "pt") as file:
        return file.get_tensor(name)


def _fuse_activations(model: nn.Module) -> None:
    """transformers spells the tanh GELU out in eight operations; torch has it as one."""
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation | FastGELUActivation):
            model.set_submodule(name, nn.GELU(approximate="tanh"))
