"""The peak memory of all the processes that this one starts, together."""

import re
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch

SECONDS = 3


@contextmanager
def peak_memory():
    """Yields an object whose `gib` is final after the block: of the GPUs if there are any."""
    peak, done = SimpleNamespace(gib=0.0), threading.Event()
    held = _on_gpus if torch.cuda.is_available() else _on_host
    before = held()

    def watch():
        while not done.wait(SECONDS):
            peak.gib = max(peak.gib, (held() - before) / 2**30)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()


def host_peak(process):
    """In bytes."""
    return 1024 * int(
        re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    )


def _on_gpus():
    sizes = map(torch.cuda.mem_get_info, range(torch.cuda.device_count()))
    return sum(total - free for free, total in sizes)


def _on_host():
    """Each process's own peak, with pages that several share counted once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError, TypeError):  # it has ended
            now = process.memory_full_info()
            total += host_peak(process) - now.rss + now.pss
    return total
