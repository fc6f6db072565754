"""What `doctor` reports. These fields are the keys of its JSON."""

from dataclasses import dataclass, field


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
