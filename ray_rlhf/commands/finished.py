"""Opening a finished run on this machine, which may not be the one that trained it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ray_rlhf import notices
from ray_rlhf.config.runs import Run
from ray_rlhf.errors import RunError
from ray_rlhf.gpus import check_gpus


@contextmanager
def loaded_here(run: Run) -> Iterator[Run]:
    """The run with no `auto` left. The libraries' chatter is dropped meanwhile."""
    ignored = check_gpus()

    import torch

    from ray_rlhf import hardware
    from ray_rlhf.config.resolve import resolve
    from ray_rlhf.reporting.chatter import Chatter

    found = hardware.probe()
    config, _ = resolve(
        run.config, rows=1, cuda=found.cuda, native_bfloat16=found.native_bfloat16, gpus=0
    )
    config.rollout.max_staleness = 0  # nothing learns here
    if not found.native_bfloat16 and config.model.quantization == "none":  # or codes would move
        config.model.dtype = "float32"
    with Chatter().capturing():
        for note in ignored:
            notices.post(note)
        try:
            yield replace(run, config=config)
        except torch.OutOfMemoryError:
            raise RunError(
                "the GPU ran out of memory; lower learner.micro_batch_tokens, which is "
                f"{config.learner.micro_batch_tokens}"
            ) from None
