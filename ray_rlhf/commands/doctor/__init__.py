"""`doctor`: checking this machine's code paths against plain transformers and PEFT."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from ray_rlhf import notices
from ray_rlhf.errors import InputError, first_line
from ray_rlhf.gpus import check_gpus


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str

    def __str__(self) -> str:
        return f"{'ok' if self.ok else 'FAILED':<7}{self.name}: {self.detail}"


@dataclass
class Findings:
    machine: dict[str, str] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    speed: dict[str, float] = field(default_factory=dict)  # tokens a second


def examine(say: Callable[[str], None]) -> Findings:
    """Run every check. `say` is called with each finding at once."""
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

    from ray_rlhf.commands.doctor import checks, speed
    from ray_rlhf.reporting.library_logs import LibraryLogs

    findings.machine = speed.machine()
    say(", ".join(f"{name} {value}" for name, value in findings.machine.items()))
    with LibraryLogs().capturing(), TemporaryDirectory(prefix="ray-rlhf-") as folder:
        for name, check in checks.for_this_device(Path(folder)).items():
            add(_attempt(name, check))
        add(_attempt("speed", lambda: speed.measure(Path(folder), findings.speed)))
    for name, value in findings.speed.items():
        say(f"{name:<34}{value:>10,.0f}")
    return findings


def _attempt(name: str, check: Callable[[], str]) -> Check:
    """A fast path that was given up counts as a failure, though a run would go on without it."""
    try:
        ok, detail = True, check()
    except Exception as error:  # the point is to report whatever this machine does
        ok, detail = False, f"{type(error).__name__}: {first_line(error)}"
    given_up = notices.take()
    return Check(name, ok and not given_up, "; ".join([detail, *given_up]))
