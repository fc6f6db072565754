"""Opening a finished run, and using it wherever the settings name a model or an adapter."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from ray_rlhf.config.algorithms import ILQLSettings
from ray_rlhf.config.loading import STORED_HEADER, load_config
from ray_rlhf.config.model import ModelSettings
from ray_rlhf.config.paths import expanded
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.storage import is_uri, join_path, local_path, parent

HEADS = "heads.safetensors"
STEP_RECORD = "step.json"  # in a copy of one step: which run and step it is
INITIAL, BASE = "initial", "base"  # a corrected adapter's initial weights; LoftQ's new base
# The file of each kind of result that is uploaded last.
RESULT_MARKERS = {"adapter": "adapter_config.json", "model": "config.json"}
_FIXED = (
    "algorithm.name",
    "lora",
    "model.adapter",
    "model.num_layers_unfrozen",
    "model.quantization",
    "model.double_quantization",
    "model.quantize_experts",
    "model.chat_template",
    "model.eos_token",
)


@dataclass(frozen=True)
class Run:
    """A finished run: where it is, and the config that it was trained with."""

    uri: str
    path: Path  # that folder, or a local copy if it is remote
    config: Config
    location: str  # of the result: `uri`, or that of a copy of one step
    stored: Config  # the config without any overrides
    overridden: tuple[str, ...]  # the dotted names that those set

    def overrides(self, dotted: str) -> bool:
        """Whether an override set this setting, its group or a part of it."""
        own = f"{dotted}."
        return any(own.startswith(f"{name}.") or name.startswith(own) for name in self.overridden)

    @property
    def result(self) -> Path:
        return self.path / self.config.result_name

    @property
    def result_uri(self) -> str:
        return join_path(self.location, self.config.result_name)

    @property
    def model(self) -> ModelSettings:
        """Settings that load the result. Its tokenizer already has the template and end token."""
        source = {"adapter" if self.config.lora else "name": self.result_uri}
        unset = dict.fromkeys(("adapter", "chat_template", "eos_token", "special_tokens"))
        unset |= dict.fromkeys(("adapter_revision", "chat_template_revision"))
        return with_init_from(self.config, self.uri).model.model_copy(update=unset | source)


def with_init_from(config: Config, uri: str) -> Config:
    """A config that loads the initial adapter from the run at `uri`, and does not compute it."""
    if not (config.lora and config.corrects):
        return config
    lora = config.lora.model_copy(update={"init": "default", "init_from": join_path(uri, INITIAL)})
    name = join_path(uri, BASE) if config.rewrites_base else config.model.name
    model = config.model.model_copy(update={"name": name})
    return config.model_copy(update={"lora": lora, "model": model})


def is_run(name: str) -> bool:
    """A config.yaml alone does not tell, since a model's folder may have one too."""
    files = ("config.yaml", "config.json", "adapter_config.json")
    folder = Path(local_path(name))
    return [(folder / file).is_file() for file in files] == [True, False, False]


def is_in_run(name: str) -> bool:
    """Whether a run's folder holds this. A project may have a config.yaml and a model/ too."""
    settings = Path(local_path(parent(name)), "config.yaml")
    return is_run(parent(name)) and settings.read_bytes().startswith(STORED_HEADER.encode())


def has_result(config: Config) -> bool:
    result = Path(local_path(config.output_dir), config.result_name)
    return (result / RESULT_MARKERS[result.name]).exists()


def find_run(name: str, overrides: Iterable[str] = ()) -> Run:
    """A run that may not have finished."""
    uri = name if is_uri(name) else str(Path(expanded(name)).resolve())
    path = Path(local_path(uri))
    if not path.exists() or (is_uri(uri) and not is_run(str(path))):
        raise InputError(f"there is no run at {uri}")
    if not is_run(str(path)):
        runs = [str(near) for near in (path.parent, *sorted(path.glob("*"))) if is_run(str(near))]
        advice = f"; give {' or '.join(runs)}" if runs else ""
        raise InputError(f"{path} is not a run's folder, as it has no config.yaml{advice}")
    file = path / "config.yaml"
    step = path / STEP_RECORD
    owner = json.loads(step.read_bytes())["run"] if step.is_file() else uri
    overrides = list(overrides)
    names = tuple(override.partition("=")[0] for override in overrides)
    run = Run(owner, path, load_config(file, overrides), uri, load_config(file), names)
    for dotted in _FIXED:
        if attrgetter(dotted)(run.config) != attrgetter(dotted)(run.stored):
            raise InputError(f"{dotted} is fixed by the run's training, so it cannot be changed")
    return run


def open_run(name: str, overrides: Iterable[str] = ()) -> Run:
    run = find_run(name, overrides)
    uri = run.uri
    if not (run.result / RESULT_MARKERS[run.result.name]).exists():
        raise InputError(
            f"the run in {uri} has not finished: it has no {run.result.name}/. A stored step is "
            f"named as in {uri}@best"
        )
    if run.config.rewrites_base and not Path(local_path(run.model.name), "config.json").exists():
        raise InputError(f"the run in {uri} has lost the {BASE}/ that its adapter was trained on")
    guided = isinstance(run.config.algorithm, ILQLSettings)
    if (guided or (run.config.classifies and run.config.lora)) and not (
        run.result / HEADS
    ).exists():
        raise InputError(f"the run in {uri} has lost its head: its result has no {HEADS}")
    return run


def quantized_run(name: str | None) -> Run | None:
    """The run on a quantised base that `name` is, or whose `adapter/` it is, if there is one."""
    if not name:
        return None
    uri = parent(name) if join_path(parent(name), "adapter") == name and is_in_run(name) else name
    if not is_run(uri):
        return None
    quantization = load_config(Path(local_path(uri), "config.yaml")).model.quantization
    return None if quantization == "none" else open_run(uri)


def starting_model(model: ModelSettings) -> ModelSettings:
    """Resolve a run given as `name` or `adapter` into a base model and, with LoRA, an adapter."""
    runs = [name for name in (model.adapter, model.name) if name and is_run(name)]
    if runs and not model.processor:  # images are read as the run learned to read them
        model = model.model_copy(update={"processor": find_run(runs[0]).config.model.processor})
    if owner := quantized_run(model.adapter):
        model = model.model_copy(update={"adapter": owner.location})
    if model.adapter and is_run(model.adapter):
        run = open_run(model.adapter)
        if not run.config.lora:
            return model.model_copy(update={"name": run.result_uri, "adapter": None})
        base = run.model.name
        if (Path(base).is_absolute() or is_uri(base)) and is_in_run(base):
            return model.model_copy(update={"name": base})  # another run's whole model
    if not is_run(model.name):
        return model
    run = open_run(model.name)
    if not run.config.lora:
        return model.model_copy(update={"name": run.result_uri})
    if model.adapter:
        raise InputError(f"model.name: {model.name} holds an adapter, so leave model.adapter out")
    return model.model_copy(update={"name": run.model.name, "adapter": model.name})
