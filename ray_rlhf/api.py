"""The Python API: training and sweeping, and using a run's result."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from ray_rlhf.commands.evaluate import Given, measure, open_subject
from ray_rlhf.commands.export import export as export_run
from ray_rlhf.commands.generate import generate as generate_from
from ray_rlhf.commands.model_source import open_source
from ray_rlhf.commands.pipeline import train_stages
from ray_rlhf.commands.response_file import ResponseFile
from ray_rlhf.commands.train import train_one
from ray_rlhf.config.arguments import GivenRewards, with_arguments, with_callbacks
from ray_rlhf.config.loading import ConfigSource, load_config, read_raw, with_algorithm
from ray_rlhf.config.stages import load_stages
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.storage import is_uri
from ray_rlhf.data.rows import InMemory, is_data_frame
from ray_rlhf.driver.stored_steps import Step, open_step, pin_steps
from ray_rlhf.sweeps.driver import run_sweep
from ray_rlhf.sweeps.settings import SweepSource, load_sweep


def train(
    config: ConfigSource,
    overrides: Iterable[str] = (),
    *,
    rewards: GivenRewards | None = None,
    data: InMemory | None = None,
    eval_data: InMemory | None = None,
    algorithm: type | None = None,
    callbacks: object | Sequence[object] = (),
) -> Path | str:
    """Train, and return the run's folder or its URI; for a pipeline, its last stage's.

    `config` and `overrides` are as for `load_config`. `rewards` (callables or reward settings),
    `data` and `eval_data` (prompts, rows or a DataFrame) and `algorithm` (a class) replace those
    in the settings. `callbacks` (objects, classes or paths) are added to those in the settings.
    """
    raw = read_raw(config)
    if "stages" not in raw:
        raw = with_algorithm(raw, algorithm) if algorithm else raw
        raw = with_arguments(load_config(raw, overrides), rewards, data, eval_data)
        uri = train_one(load_config(with_callbacks(raw, callbacks)), data, eval_data)
    elif any(given is not None for given in (rewards, data, eval_data, algorithm)):
        raise InputError("a pipeline's stages name their own rewards and data, and their algorithm")
    else:
        stages = [
            replace(stage, config=load_config(with_callbacks(stage.config, callbacks)))
            for stage in load_stages(raw, overrides)
        ]
        uri = train_stages(stages)
    return uri if is_uri(uri) else Path(uri)


def sweep(
    config: SweepSource,
    overrides: Iterable[str] = (),
    *,
    rewards: GivenRewards | None = None,
    data: InMemory | None = None,
    eval_data: InMemory | None = None,
    algorithm: type | None = None,
    callbacks: object | Sequence[object] = (),
) -> Path | str:
    """Search settings, and return the sweep's folder or its URI.

    `config` is a sweep's file, recipe or settings. The other arguments are as for `train`.
    """
    search = load_sweep(config, overrides)
    base = with_algorithm(search.base, algorithm) if algorithm else search.base
    base = with_callbacks(with_arguments(base, rewards, data, eval_data), callbacks)
    pin_steps(base)
    uri = run_sweep(replace(search, base=base), data, eval_data)
    return uri if is_uri(uri) else Path(uri)


def evaluate(
    source: ConfigSource,
    overrides: Iterable[str] = (),
    *,
    step: Step = None,
    rewards: GivenRewards | None = None,
    data: InMemory | None = None,
    eval_data: InMemory | None = None,
    algorithm: type | None = None,
    output: Path | str | None = None,
) -> dict[str, float]:
    """The held-out metrics of a run, or of a config's model or a plain model, untrained.

    `step` is the number of a stored step, or "best". By default it is the run's result. The other
    arguments are as for `train`. A run does not store them, so pass again what it was given.
    `output` names a JSON Lines file for every response and its scores.
    """
    data, eval_data = (
        list(rows) if isinstance(rows, Iterator) else rows for rows in (data, eval_data)
    )
    given = Given(rewards, data, eval_data, algorithm)
    file = None if output is None else ResponseFile(output)
    with open_subject(source, overrides, step, given=given) as subject:
        return measure(subject, file).metrics


def generate(
    run: ConfigSource,
    prompts: str | Sequence[str],
    overrides: Iterable[str] = (),
    *,
    step: Step = None,
    images: Sequence[object] = (),
) -> list[str]:
    """A response to each prompt, from a run's result or its `step`.

    `run` may also be a config, a recipe, or a model's hub id or folder, which is used untrained.
    Every prompt gets all the `images`: paths, bytes or PIL images.
    """
    if not isinstance(images, list | tuple):
        raise InputError(f"images should be a list, not a {type(images).__name__}")
    if is_data_frame(prompts):
        raise InputError("prompts should be one column of the DataFrame, as in frame['prompt']")
    with open_source(run, overrides, step) as opened:
        listed = [prompts] if isinstance(prompts, str) else [*prompts]
        samples, _ = generate_from(opened, listed, images)
    return [sample.response.text for sample in samples]


def export(
    run: Path | str,
    out: Path | str,
    *,
    step: Step = None,
    dtype: Literal["float32", "bfloat16", "float16"] = "float32",
    adapter: bool = False,
) -> Path:
    """Write a run's result or its `step` as a merged model, and return that folder.

    With `adapter`, it writes only the LoRA adapter.
    """
    with open_step(str(run), step=step) as opened:
        return export_run(opened, str(out), dtype, None, adapter=adapter)[0]
