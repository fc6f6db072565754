"""When glibc's allocator gives freed memory back. With another allocator, these do nothing."""

import ctypes
import gc

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3


def keep_freed(frugal: bool = False) -> None:
    """Reuse freed memory for CPU tensors. A page fault takes longer than computing on the page.

    With `frugal`, only small blocks. Where weights come and go, an activation would take a corner
    of each freed one, and the heap would grow to the size of the whole model.
    """
    _call("mallopt", _MMAP_THRESHOLD, 2**22 if frugal else 2**25)
    _call("mallopt", _TRIM_THRESHOLD, 2**31 - 1)
    _call("mallopt", _TOP_PAD, 2**26)  # with less, a thread's emptied heap is unmapped


def return_large_blocks() -> None:
    """Return large blocks when they are freed, or each thread would hold a checkpoint's worth."""
    _call("mallopt", _MMAP_THRESHOLD, 2**17)


def release_unused() -> None:
    """Call between runs. Adapters and optimisers have reference cycles, so collect them first."""
    gc.collect()
    _call("malloc_trim", 0)


def _call(name: str, *arguments: int) -> None:
    if function := getattr(ctypes.CDLL(None), name, None):
        function(*arguments)
