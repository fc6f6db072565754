"""What this process computes on."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Hardware:
    cuda: bool
    native_bfloat16: bool
    threads: int


def probe() -> Hardware:
    threads = torch.get_num_threads()
    if torch.cuda.is_available():
        return Hardware(True, torch.cuda.is_bf16_supported(including_emulation=False), threads)
    return Hardware(False, torch.cpu._is_avx512_bf16_supported(), threads)


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
