"""When glibc's allocator gives freed memory back. With another allocator, these do nothing."""

import ctypes
import gc

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3


def keep_freed() -> None:
    """For tensors on a CPU. Faulting in a fresh page takes longer than computing on it."""
    _call("mallopt", _MMAP_THRESHOLD, 2**25)
    _call("mallopt", _TRIM_THRESHOLD, 2**30)
    _call("mallopt", _TOP_PAD, 2**26)  # with less, a thread's emptied heap is unmapped


def return_large_blocks() -> None:
    """As they are freed. Otherwise each thread comes to keep the memory of a checkpoint."""
    _call("mallopt", _MMAP_THRESHOLD, 2**17)


def tidy() -> None:
    """Between runs. Overlays and optimisers refer to themselves."""
    gc.collect()
    _call("malloc_trim", 0)


def _call(name: str, *arguments: int) -> None:
    if function := getattr(ctypes.CDLL(None), name, None):
        function(*arguments)
