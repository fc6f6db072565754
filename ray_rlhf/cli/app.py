"""The `ray-rlhf` command."""

import json
import math
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from ray_rlhf import api
from ray_rlhf.commands.chat import chat as chat_with
from ray_rlhf.commands.data import show_data
from ray_rlhf.commands.doctor import examine
from ray_rlhf.commands.evaluate import (
    Comparison,
    Measured,
    compare,
    measure,
    open_subject,
    other_source,
)
from ray_rlhf.commands.export import export as export_run
from ray_rlhf.commands.generate import conversations, transcript
from ray_rlhf.commands.generate import generate as generate_from
from ray_rlhf.commands.model_source import open_source
from ray_rlhf.commands.plan import show_plan
from ray_rlhf.commands.recipes import copy_recipe, recipe_lines
from ray_rlhf.commands.report import write_report
from ray_rlhf.commands.response_file import ResponseFile
from ray_rlhf.commands.score import show_scores
from ray_rlhf.commands.serve import KEY_VARIABLE
from ray_rlhf.commands.serve import serve as serve_models
from ray_rlhf.config.algorithms import ILQLSettings
from ray_rlhf.config.settings import Config
from ray_rlhf.config.stages import load_one
from ray_rlhf.convert import convert as convert_file
from ray_rlhf.convert.draft import TO_FIX
from ray_rlhf.core import notices
from ray_rlhf.core.errors import InputError, RunError
from ray_rlhf.core.waiting import waiting
from ray_rlhf.data.items import as_messages
from ray_rlhf.driver.interrupts import Interrupts
from ray_rlhf.driver.stored_steps import open_step, with_steps_pinned
from ray_rlhf.exporting.model_card import UNGUIDED
from ray_rlhf.reporting.terminal import printable

ConfigArgument = Annotated[str, typer.Argument(help="A YAML file, or the name of a recipe.")]
RunArgument = Annotated[str, typer.Argument(help="A run's folder, or its URI.")]
ModelArgument = Annotated[
    str,
    typer.Argument(
        help="A run's folder or URI; or, untrained, a config, a recipe, or a model's id or folder."
    ),
]
Overrides = Annotated[
    list[str] | None, typer.Argument(help="Settings to change, as dotted.key=value.")
]
Stage = Annotated[str | None, typer.Option(help="A pipeline's stage, if not the first.")]
Step = Annotated[
    str | None, typer.Option(help="A stored step's number, or `best`. By default, the last.")
]
Changes = Annotated[
    list[str] | None, typer.Option("--set", help="A setting to change, as dotted.key=value.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]


class Dtype(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


class ComputeDtype(StrEnum):
    AUTO = "auto"
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


class TrlTrainer(StrEnum):
    GRPO = "grpo"
    RLOO = "rloo"
    SFT = "sft"
    KTO = "kto"
    DPO = "dpo"
    ORPO = "orpo"
    CPO = "cpo"
    REWARD = "reward"


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"ray-rlhf {version('ray-rlhf')}")
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """RLHF with LoRA on Ray."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


@app.command()
def train(config: ConfigArgument, overrides: Overrides = None) -> None:
    """Train with any method, or run a pipeline's stages. An interrupted run resumes."""
    with _command("Training"):
        api.train(config, overrides or ())


@app.command()
def sweep(
    sweep: Annotated[str, typer.Argument(help="A sweep's YAML file, or the name of a recipe.")],
    overrides: Overrides = None,
) -> None:
    """Search settings, in trials that share warm workers. An interrupted sweep resumes."""
    with _command("Running the sweep"):
        api.sweep(sweep, overrides or ())


@app.command()
def plan(
    config: ConfigArgument,
    overrides: Overrides = None,
    gpus: Annotated[
        int | None, typer.Option(min=0, help="Plan for a machine with this many GPUs.")
    ] = None,
    memory: Annotated[
        float | None, typer.Option(min=0, help="GiB of each GPU, if not this machine's.")
    ] = None,
    stage: Stage = None,
    nodes: Annotated[
        int | None, typer.Option(min=1, help="Plan for this many such machines.")
    ] = None,
    gpu_type: Annotated[
        str | None,
        typer.Option(help="Take memory and dtypes from a GPU's name, such as T4 or A100-80GB."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show each worker's node, GPU and estimated memory, without loading weights."""
    with _command("Planning the run"):
        show_plan(_load(config, overrides, stage), gpus, memory, nodes, as_json, gpu_type)


@app.command()
def doctor(
    model: Annotated[
        str | None, typer.Argument(help="A hub id or a folder. By default, tiny random models.")
    ] = None,
    dtype: Annotated[
        ComputeDtype, typer.Option(help="The model's, as in model.dtype.")
    ] = ComputeDtype.AUTO,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the model repository's own code.")
    ] = False,
    compiles: Annotated[
        bool, typer.Option("--compile", help="Check torch.compile too, which takes minutes.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check this machine's GPU or CPU, or a model on it, against plain transformers and PEFT."""

    def say(line: str) -> None:
        typer.echo(printable(line), err=as_json)

    with _command("Running the checks"):
        findings = examine(say, model, dtype.value, trust_remote_code, compiles)
    if as_json:
        typer.echo(json.dumps(asdict(findings)))
    raise typer.Exit(0 if all(check.ok for check in findings.checks) else 1)


@app.command()
def data(
    config: ConfigArgument,
    overrides: Overrides = None,
    as_json: AsJson = False,
    rows: Annotated[
        int | None, typer.Option(min=1, help="How many to show: 3, or with --json all.")
    ] = None,
    stage: Stage = None,
) -> None:
    """Show rows as the model will see them, and where the loss falls."""
    with _command("Preparing the rows"):
        show_data(_load(config, overrides, stage), as_json, rows)


@app.command()
def score(
    config: ConfigArgument,
    overrides: Overrides = None,
    as_json: AsJson = False,
    stage: Stage = None,
) -> None:
    """Run the rewards on the responses that data.train holds, without loading the policy."""
    with _command("Scoring the responses"):
        show_scores(_load(config, overrides, stage), as_json)


@app.command("eval")
def evaluate(
    run: ModelArgument,
    overrides: Overrides = None,
    as_json: AsJson = False,
    step: Step = None,
    against: Annotated[
        str | None,
        typer.Option(help="Compare with this: another step of the run, a run, or a config."),
    ] = None,
    stage: Stage = None,
    output: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write every response with its scores, as JSON Lines."),
    ] = None,
) -> None:
    """Score a run's result, or an untrained model, on held-out data."""
    changes = overrides or ()
    with _command("Evaluating"):
        file = None if output is None else ResponseFile(output)
        with open_subject(run, changes, step, stage) as subject:
            if against is None:
                _show_metrics(measure(subject, file), as_json)
                return
            source, other_step = other_source(run, against)
            with open_subject(source, changes, other_step, scored_as=subject.config) as other:
                _show_comparison(compare(subject, other, file), as_json)


def _show_metrics(measured: Measured, as_json: bool) -> None:
    _note([*measured.notes, *notices.take()])
    table = "\n".join(f"{name:<24} {value:z.4f}" for name, value in measured.metrics.items())
    typer.echo(json.dumps(_strict(measured.metrics)) if as_json else printable(table))


def _show_comparison(comparison: Comparison, as_json: bool) -> None:
    own, other, differences = comparison
    _note([*own.notes, *notices.take()])
    lines, paired = [f"{'':<24} {'this':>9} {'against':>9} {'difference':>10}"], {}
    for name, (mean, error) in differences.items():
        both = f"{own.metrics[name]:z9.4f} {other.metrics[name]:z9.4f}"
        lines.append(f"{name:<24} {both} {mean:+z10.4f} ± {error:.4f}")
        paired[name] = _strict({"mean": mean, "stderr": error})
    whole = {
        "metrics": _strict(own.metrics),
        "against": _strict(other.metrics),
        "difference": paired,
    }
    typer.echo(json.dumps(whole) if as_json else printable("\n".join(lines)))


def _strict(metrics: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


@app.command()
def generate(
    run: ModelArgument,
    prompts: Annotated[list[str], typer.Argument(help="Text, or a JSON list of messages.")],
    image: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="An image for each prompt. Repeat it for several."),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 is greedy. By default, eval.temperature.")
    ] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1)] = None,
    changes: Changes = None,
    as_json: AsJson = False,
    step: Step = None,
    stage: Stage = None,
) -> None:
    """Sample from a run's result, or from an untrained model."""
    given = {"eval.temperature": temperature, "rollout.max_new_tokens": max_new_tokens}
    overrides = [f"{key}={value}" for key, value in given.items() if value is not None]
    with (
        _command("Generating"),
        open_source(run, [*(changes or ()), *overrides], step, stage) as opened,
    ):
        samples, notes = generate_from(opened, prompts, image or ())
    _note([*notes, *notices.take()])
    for prompt, sample in zip(prompts, samples, strict=True):
        text, episode = sample.response.text, sample.response.episode
        messages = as_messages(sample.prompt.content) + episode.messages if episode else []
        if as_json:
            whole = {"messages": messages, "reward": episode.reward} if episode else {}
            parts = {"sequences": conversations(sample)} if episode and episode.sequences else {}
            typer.echo(json.dumps({"prompt": prompt, "response": text, **whole, **parts}))
        elif episode:
            typer.echo(printable(transcript(sample) + ("\n" if prompts[1:] else "")))
        else:
            typer.echo(printable(f"> {prompt}\n{text}\n" if prompts[1:] else text))


@app.command()
def export(
    run: RunArgument,
    out: Annotated[str, typer.Argument(help="A new or empty folder, or an earlier export.")],
    push: Annotated[
        str | None, typer.Option(metavar="REPO", help="Upload it to this repository of the hub.")
    ] = None,
    allow_public: Annotated[
        bool, typer.Option("--allow-public", help="Push even if that repository is public.")
    ] = False,
    dtype: Annotated[
        Dtype, typer.Option(help="16 bits halve the size, and round small updates away.")
    ] = Dtype.FLOAT32,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write only the LoRA adapter, without its base.")
    ] = False,
    step: Step = None,
) -> None:
    """Write a run's result as a merged, standalone model, with a Modelfile for Ollama."""
    with _command("Exporting the model"), open_step(run, step=step) as finished:
        folder, url = export_run(finished, out, dtype, push, allow_public, adapter)
    _note(notices.take())
    what = "adapter" if adapter else "model"
    typer.echo(f"The {what} is in {folder}" + (f" and at {url}" if url else ""))
    if isinstance(finished.config.algorithm, ILQLSettings):
        typer.echo(UNGUIDED)


@app.command()
def serve(
    runs: Annotated[
        list[str], typer.Argument(help="Runs, sweeps or a plain model, all on one base.")
    ],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="Any but loopback needs a key.")] = "127.0.0.1",
    api_key: Annotated[
        str | None, typer.Option(envvar=KEY_VARIABLE, help="The key that clients must send.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The `model` that clients ask for, if you serve one.")
    ] = None,
    changes: Changes = None,
) -> None:
    """Serve runs through an OpenAI-compatible API, until Ctrl-C."""

    def ready(url: str, names: list[str], notes: list[str]) -> None:
        _note(notes)
        typer.echo(printable(f"Serving at {url}\nModels: {', '.join(names)}"))

    with _errors_as_messages():
        serve_models(runs, changes or [], host, port, api_key, ready, name)


@app.command()
def chat(
    run: Annotated[str, typer.Argument(help="A run's folder or URI, or a model's id or folder.")],
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 is greedy. By default, rollout.temperature.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="By default, what the context leaves.")
    ] = None,
    changes: Changes = None,
) -> None:
    """Talk to a run's result, or to a plain model, in the terminal."""
    with _errors_as_messages():
        chat_with(run, changes or [], temperature, max_new_tokens)


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(help="Runs, pipelines or sweeps, live ones too.")],
    out: Annotated[
        str | None,
        typer.Option(help="By default report.html: in the folder, or for several here."),
    ] = None,
) -> None:
    """Write one offline page of plots, warnings, samples and settings. Runs share the plots."""
    with _command("Writing the report"):
        typer.echo(printable(f"The report is {write_report(runs, out)}"))


@app.command()
def convert(
    file: Annotated[Path, typer.Argument(help="YAML or JSON.")],
    trainer: Annotated[
        TrlTrainer | None, typer.Option(help="The TRL trainer that the file is for.")
    ] = None,
) -> None:
    """Print our YAML for a config of TRL, axolotl, LLaMA-Factory, trlx or llm_qlora."""
    with _command("Converting the config"):
        text = convert_file(file, trainer and trainer.value)
        typer.echo(text.encode(), nl=False)
        if count := text.count(f"\n# {TO_FIX}"):  # the output is usually sent to a file
            typer.echo(f"Read the top of the output before you train: {count} to fix.", err=True)


@app.command()
def recipes(
    name: Annotated[str | None, typer.Argument(help="The recipe to copy.")] = None,
    folder: Annotated[Path, typer.Argument(help="Where to.")] = Path(),
) -> None:
    """List the recipes, or copy one with its data, to edit."""
    with _command("Reading the recipes"):
        for line in copy_recipe(name, folder) if name else recipe_lines():
            typer.echo(line)


def run_as_program(*arguments: str) -> None:
    """The process's entry point. `arguments` go before those of the command line."""
    Interrupts.owns_process = True
    app([*arguments, *sys.argv[1:]], prog_name="ray-rlhf")


def _load(config: str, overrides: list[str] | None, stage: str | None) -> Config:
    return with_steps_pinned(load_one(config, overrides or (), stage))


def _note(lines: list[str]) -> None:
    for line in lines:
        typer.echo(printable(line), err=True)


@contextmanager
def _command(doing: str) -> Iterator[None]:
    """Show that the command is at work, and turn an error into a message and an exit status."""
    with _errors_as_messages(), waiting(doing):
        yield


@contextmanager
def _errors_as_messages() -> Iterator[None]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except RunError as error:
        _note([f"error: {error}"])
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt:
        typer.echo("interrupted", err=True)
        raise typer.Exit(130) from None
