"""What this process computes on."""

import resource
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ray_rlhf.core.cores import core_count, memory_bytes
from ray_rlhf.core.internals.torch import cpu_supports


@dataclass(frozen=True)
class Hardware:
    cuda: bool
    native_bfloat16: bool
    threads: int
    gpu_gb: float | None = None  # the memory of one GPU, if it is known
    host_gb: float = field(default_factory=lambda: memory_gb(on_gpu=False))

    @property
    def fastest_dtype(self) -> str:
        if self.native_bfloat16:
            return "bfloat16"
        return "float16" if self.cuda else "float32"

    def dtype_for(self, wanted: str) -> str:
        """`wanted` if this hardware computes it natively, and otherwise float32."""
        native = {"bfloat16": self.native_bfloat16, "float16": self.cuda}
        return wanted if native.get(wanted) else "float32"


def probe(gpus_allowed: bool = True) -> Hardware:
    threads = min(torch.get_num_threads(), core_count())
    if gpus_allowed and torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return Hardware(True, native, threads, memory_gb(on_gpu=True))
    return Hardware(False, cpu_supports("avx512_bf16"), threads)


def weakest(machines: list[Hardware]) -> Hardware:
    """What all of these machines have."""
    return Hardware(
        cuda=all(machine.cuda for machine in machines),
        native_bfloat16=all(machine.native_bfloat16 for machine in machines),
        threads=min(machine.threads for machine in machines),
        gpu_gb=min((machine.gpu_gb for machine in machines if machine.gpu_gb), default=None),
        host_gb=min(machine.host_gb for machine in machines),
    )


def is_amd() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "AuthenticAMD" in info.read_text()


def gpu_count() -> int:
    return torch.cuda.device_count()


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def memory_gb(on_gpu: bool) -> float:
    total = torch.cuda.get_device_properties(0).total_memory if on_gpu else memory_bytes()
    return total / 2**30


def peak_memory() -> dict[str, float]:
    """This process's peak memory so far, in GiB."""
    unit = 1 if sys.platform == "darwin" else 1024
    peaks = {"memory/peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30}
    if torch.cuda.is_available():
        peaks["memory/peak_gpu_gb"] = torch.cuda.max_memory_allocated() / 2**30
    return peaks
