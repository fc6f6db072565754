"""Adapting a finished run's config to this machine, which may not be the one that trained it."""

from collections.abc import Iterator
from contextlib import contextmanager

from ray_rlhf.config.base import with_values
from ray_rlhf.config.settings import Config
from ray_rlhf.core import notices
from ray_rlhf.core.errors import OutOfMemory, RunError
from ray_rlhf.core.gpus import check_gpus
from ray_rlhf.core.importing import import_libraries


@contextmanager
def on_this_machine(config: Config) -> Iterator[Config]:
    """The config with no `auto` left. The libraries' logs are discarded meanwhile."""
    ignored = check_gpus()

    import_libraries()
    import torch

    from ray_rlhf.core import hardware
    from ray_rlhf.planning.auto import resolve
    from ray_rlhf.reporting.library_logs import LibraryLogs

    found = hardware.probe()
    config, _ = resolve(
        config, rows=1, cuda=found.cuda, native_bfloat16=found.native_bfloat16, gpus=0
    )
    config.rollout.max_staleness = 0  # nothing learns here
    config.rollout.engine = "native"  # the policy is loaded here anyway, and vLLM may be missing
    if config.model.quantization == "none":  # quantised weights would change with the dtype
        config = with_values(config, {"model.dtype": found.dtype_for(config.model.dtype)})
    with LibraryLogs().capturing():
        for note in ignored:
            notices.post(note)
        try:
            yield config
        except (torch.OutOfMemoryError, OutOfMemory):
            raise RunError(
                "the GPU ran out of memory; lower learner.micro_batch_tokens, which is "
                f"{config.learner.micro_batch_tokens}"
            ) from None
