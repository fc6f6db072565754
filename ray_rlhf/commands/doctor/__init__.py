"""`doctor`: checking this machine, or a checkpoint on it, against plain transformers and PEFT."""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from ray_rlhf.commands.doctor.findings import Check, Findings
from ray_rlhf.core import notices
from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.gpus import check_gpus
from ray_rlhf.core.importing import import_libraries
from ray_rlhf.core.waiting import waiting


def examine(
    say: Callable[[str], None],
    model: str | None = None,
    dtype: str = "auto",
    trust_remote_code: bool = False,
    compiles: bool = False,
) -> Findings:
    """Check the machine, or else `model` on it. `say` is called with each finding at once."""
    if model is None and (dtype != "auto" or trust_remote_code):
        raise InputError("--dtype and --trust-remote-code need a MODEL to check")
    findings = Findings()

    def add(check: Check) -> None:
        findings.checks.append(check)
        say(str(check))

    try:
        for ignored in check_gpus():
            add(Check("the GPU", False, ignored))
    except InputError as error:
        add(Check("the GPU", False, str(error)))
        return findings

    import_libraries()
    from ray_rlhf.commands.doctor import checks, speed
    from ray_rlhf.reporting.library_logs import LibraryLogs

    findings.machine = speed.machine()
    say(", ".join(f"{name} {value}" for name, value in findings.machine.items()))
    with LibraryLogs().capturing(), TemporaryDirectory(prefix="ray-rlhf-") as folder:
        if model is not None:
            for found in _checkpoint_checks(
                model, dtype, trust_remote_code, compiles, Path(folder)
            ):
                add(found)
            return findings
        for name, check in checks.for_this_device(Path(folder), compiles).items():
            add(_attempt(name, check))
        add(_attempt("speed", lambda: speed.measure(Path(folder), findings.speed)))
    for name, value in findings.speed.items():
        say(f"{name:<34}{value:>10,.0f}")
    return findings


def _checkpoint_checks(
    model: str, dtype: str, trust_remote_code: bool, compiles: bool, folder: Path
) -> Iterator[Check]:
    """A model that cannot be loaded or trained is bad input, and any other error a failed check."""
    import torch

    from ray_rlhf.commands.doctor.checkpoint import check_checkpoint, checkpoint_settings

    config = checkpoint_settings(model, dtype, trust_remote_code, compiles)
    yield Check("the model", True, f"{model} in {config.model.dtype}")
    try:
        yield from check_checkpoint(config, folder)
    except InputError:
        raise
    except torch.OutOfMemoryError:
        advice = "A run needs model.quantization or learner.zero_stage=3; see `ray-rlhf plan`"
        yield Check("memory", False, f"it does not fit one GPU in {config.model.dtype}. {advice}")
    except Exception as error:
        yield Check("the comparison", False, f"{type(error).__name__}: {first_line(error)}")


def _attempt(name: str, check: Callable[[], str]) -> Check:
    """A fast path that was given up counts as a failure, though a run would go on without it."""
    try:
        with waiting(f"Checking: {name}"):
            ok, detail = True, check()
    except Exception as error:  # the point is to report whatever this machine does
        ok, detail = False, f"{type(error).__name__}: {first_line(error)}"
    given_up = notices.take()
    return Check(name, ok and not given_up, "; ".join([detail, *given_up]))
