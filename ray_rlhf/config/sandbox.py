"""Settings of the sandbox that runs model-written code."""

from ray_rlhf.config.base import Count, Positive, Settings


class SandboxSettings(Settings):
    enabled: bool = True
    """false runs the model's code as your user, with your files and network. The limits below
    still hold."""
    seconds: Positive = 10.0
    """The time allowed for one program, or for one test. A response's failed tests have three times
    this in all."""
    memory_gb: Positive = 1.0
    """The memory of all its processes and the files that it writes, in GiB. It also limits each
    process's address space."""
    processes: Count = 16
    """The most processes and threads that it may have."""
    output_bytes: Count = 1_000_000
    """It is ended if it prints more than this."""
