"""Settings of the sandbox that runs model-written code."""

from ray_rlhf.config.base import Count, Positive, Settings


class SandboxSettings(Settings):
    enabled: bool = True
    """false runs the model's code as your user, with your files and network. Only the limits on
    time, memory and output still hold."""
    seconds: Positive = 10.0
    """The time allowed for one program, or for one test."""
    memory_gb: Positive = 1.0
    """The address space of each of its processes, in GiB."""
    processes: Count = 16
    """The most processes and threads that it may have."""
    output_bytes: Count = 1_000_000
    """It is ended if it prints more than this."""
