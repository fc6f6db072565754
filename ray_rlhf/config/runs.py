"""A finished run, as the settings with which to load its result."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from ray_rlhf.config.algorithms import ILQLSettings
from ray_rlhf.config.loading import load_config
from ray_rlhf.config.model import ModelSettings
from ray_rlhf.config.paths import expanded
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import InputError
from ray_rlhf.places import fetched, is_address, joined, parent

HEADS = "heads.safetensors"
HELD_OUT = "held_out.sha256"  # of the rows that `data.eval_fraction` chose
STAMP = "stage.json"  # what a pipeline's stage was trained from
INITIAL, BASE = "initial", "base"  # where a corrected adapter began, and what LoftQ rewrote
RESULT_MARKS = {"adapter": "adapter_config.json", "model": "config.json"}  # stored last
_FIXED = (
    "algorithm.name",
    "lora",
    "model.adapter",
    "model.num_layers_unfrozen",
    "model.quantization",
    "model.double_quantization",
    "model.chat_template",
    "model.eos_token",
)


@dataclass(frozen=True)
class Run:
    place: str
    path: Path  # the place itself, or a copy of what is at its address
    config: Config  # as it was trained

    @property
    def result(self) -> Path:
        return self.path / self.config.result_name

    @property
    def result_place(self) -> str:
        return joined(self.place, self.config.result_name)

    @property
    def model(self) -> ModelSettings:
        """The result, as a model to start from. Its tokenizer has the template and end token."""
        source = {"adapter" if self.config.lora else "name": self.result_place}
        unset = dict.fromkeys(("adapter", "chat_template", "eos_token"))
        return with_start_in(self.config, self.place).model.model_copy(update=unset | source)


def with_start_in(config: Config, place: str) -> Config:
    """Settings that load the start which a run has stored, in place of computing it."""
    if not (config.lora and config.corrects):
        return config
    lora = config.lora.model_copy(update={"init": "default", "init_from": joined(place, INITIAL)})
    name = joined(place, BASE) if config.rewrites_base else config.model.name
    model = config.model.model_copy(update={"name": name})
    return config.model_copy(update={"lora": lora, "model": model})


def is_run(name: str) -> bool:
    """A model's folder may hold a config.yaml too."""
    files = ("config.yaml", "config.json", "adapter_config.json")
    folder = Path(fetched(name))
    return [(folder / file).is_file() for file in files] == [True, False, False]


def open_run(name: str, overrides: Iterable[str] = ()) -> Run:
    place = name if is_address(name) else str(Path(expanded(name)).resolve())
    path = Path(fetched(place))
    if not path.exists() or (is_address(place) and not is_run(str(path))):
        raise InputError(f"there is no run at {place}")
    if not is_run(str(path)):
        runs = [str(near) for near in (path.parent, *sorted(path.glob("*"))) if is_run(str(near))]
        advice = f"; give {' or '.join(runs)}" if runs else ""
        raise InputError(f"{path} is not a run's folder, as it has no config.yaml{advice}")
    run = Run(place, path, load_config(path / "config.yaml", overrides))
    trained = load_config(path / "config.yaml")
    for dotted in _FIXED:
        if attrgetter(dotted)(run.config) != attrgetter(dotted)(trained):
            raise InputError(f"{dotted} is fixed by the run's training, so it cannot be changed")
    if not (run.result / RESULT_MARKS[run.result.name]).exists():
        raise InputError(f"the run in {place} has not finished: it has no {run.result.name}/")
    if run.config.rewrites_base and not Path(fetched(run.model.name), "config.json").exists():
        raise InputError(f"the run in {place} has lost the {BASE}/ that its adapter was trained on")
    guided = isinstance(run.config.algorithm, ILQLSettings)
    if (guided or (run.config.classifies and run.config.lora)) and not (
        run.result / HEADS
    ).exists():
        raise InputError(f"the run in {place} has lost its head: its result has no {HEADS}")
    return run


def quantized_run(name: str | None) -> Run | None:
    """The one that `name` is, or is the adapter of. Its adapter suits only its own base."""
    if not name:
        return None
    place = parent(name) if joined(parent(name), "adapter") == name else name
    if not is_run(place):
        return None
    quantization = load_config(Path(fetched(place), "config.yaml")).model.quantization
    return None if quantization == "none" else open_run(place)


def starting_model(model: ModelSettings) -> ModelSettings:
    """A run may be given as `name` or as `adapter`, whether it was trained with LoRA or not."""
    if owner := quantized_run(model.adapter):
        model = model.model_copy(update={"adapter": owner.place})
    if model.adapter and is_run(model.adapter):
        run = open_run(model.adapter)
        if not run.config.lora:
            return model.model_copy(update={"name": run.result_place, "adapter": None})
        base = run.model.name
        if (Path(base).is_absolute() or is_address(base)) and is_run(parent(base)):
            return model.model_copy(update={"name": base})  # another run's whole model
    if not is_run(model.name):
        return model
    run = open_run(model.name)
    if not run.config.lora:
        return model.model_copy(update={"name": run.result_place})
    if model.adapter:
        raise InputError(f"model.name: {model.name} holds an adapter, so leave model.adapter out")
    return model.model_copy(update={"name": run.model.name, "adapter": model.name})
