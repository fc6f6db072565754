"""Two ways to try a Triton kernel without a GPU: its interpreter, and its compiler."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from types import SimpleNamespace

import pytest

# The shared memory that one program may use on a T4, an A100, an L4 or RTX 4090, and an H100.
SHARED_KIB = {75: 64, 80: 163, 89: 99, 90: 227}


@pytest.fixture(scope="session")
def interpreted():
    """Calls a function in a process whose Triton interprets. The two share the tensors' memory."""
    pytest.importorskip("triton")
    spawn, setting = get_context("spawn"), ("TRITON_INTERPRET", "1")
    with ProcessPoolExecutor(1, spawn, os.putenv, setting) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


@pytest.fixture
def compiled(monkeypatch):
    """Calls a launcher, and returns the kernels that it would run on a GPU of this capability.

    Triton specialises and compiles as it does for a real launch. Each kernel must fit in that
    GPU's shared memory.
    """
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    def compile_for(capability, launch, *arguments):
        kernels = []
        driver = SimpleNamespace(
            get_current_device=lambda: capability,  # Triton keeps each device's kernels apart
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )

        def without_running(kernel, grid):
            assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:])
            return lambda *given, **named: kernels.append(kernel.warmup(*given, grid=grid, **named))

        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(triton.JITFunction, "__getitem__", without_running)
        launch(*arguments)
        assert kernels and all(kernel.asm["cubin"] for kernel in kernels)
        assert max(kernel.metadata.shared for kernel in kernels) <= SHARED_KIB[capability] * 1024
        return kernels

    return compile_for
