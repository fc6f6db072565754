"""The `ray-rlhf` command."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from ray_rlhf import api
from ray_rlhf.errors import InputError, RunError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def main() -> None:
    """RLHF with LoRA on Ray."""


@app.command()
def train(
    config: Annotated[str, typer.Argument(help="A YAML file, or the name of a recipe.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Settings to change, as dotted.key=value.")
    ] = None,
) -> None:
    """Align a model with PPO, GRPO or RLOO."""
    with _exit_status():
        api.train(config, overrides or ())


@contextmanager
def _exit_status() -> Iterator[None]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except RunError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt:
        typer.echo("interrupted", err=True)
        raise typer.Exit(130) from None
