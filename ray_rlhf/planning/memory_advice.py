"""Finding the changes of settings that make a run fit in memory."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ray_rlhf.config.settings import Config

Changes = tuple[str, ...]  # overrides, such as "learner.zero_stage=3"
# The GiB on the fullest GPU with these changes, or None if the run could not start with them.
Peak = Callable[[Changes], float | None]

# These only cost time, and are tried with every layout.
_TUNING = (
    "learner.activations=recompute",
    "learner.micro_batch_tokens=512",
    "rollout.kv_cache_tokens=auto",
    "rollout.chunk_size=16",
    "learner.offload=optimizer",
)
# These change the results, so they are advised only if no layout fits without them.
_PRECISIONS = (
    (),
    ("model.quantization=nf4",),
    ("model.quantization=nf4", "model.double_quantization=true"),
)
_OFFLOAD = "learner.zero_stage=3", "learner.offload=all"  # the slowest of all


class Advice(NamedTuple):
    changes: Changes
    gib: float  # on the fullest GPU, with them


def advise(
    config: Config, peak: Peak, room: float, gpus: int, per_node: int, may_quantize: bool
) -> Advice:
    """The mildest changes that fit in `room` GiB or, if none do, those that come nearest."""
    tried = []
    for changes in _candidates(config, gpus, per_node, may_quantize):
        if (gib := peak(changes)) is None:
            continue
        for change in _TUNING:
            after = peak((change, *changes)) if gib > room else None
            if after is not None and after < 0.99 * gib:
                changes, gib = (change, *changes), after
        tried.append(Advice(changes, gib))
        if gib <= room:
            break
    return _without_needless(min(tried, key=lambda advice: advice.gib), peak, room)


def _candidates(config: Config, gpus: int, per_node: int, may_quantize: bool) -> Iterator[Changes]:
    layouts = list(_layouts(config, gpus, per_node))
    for offload in ((), _OFFLOAD) if gpus else ((),):
        for precision in _PRECISIONS if may_quantize else ((),):
            yield from ((*layout, *precision, *offload) for layout in layouts)


def _layouts(config: Config, gpus: int, per_node: int) -> Iterator[Changes]:
    """Ways to spread the roles over the GPUs, from the run's own to the most sharded."""
    yield ()
    samples, sharded = "rollout" in config.roles, ("learner.zero_stage=3",)
    if samples:
        colocated = ["rollout.workers=0"]
        if config.rollout.engine == "vllm":
            colocated = ["rollout.engine=native", "rollout.vllm={}", *colocated]
        if config.learner.zero_stage == 3:
            colocated += ["learner.zero_stage=2", "learner.offload=none"]
        yield tuple(colocated)
    if gpus < 2:
        return
    if samples:
        yield (f"rollout.workers={gpus // 2}",)
        yield ("scorer.gpus=1",)
    yield sharded
    if not samples:
        yield (*sharded, f"learner.workers={gpus}")
        return
    yield (*sharded, f"learner.workers={gpus - 1}", "rollout.workers=1")
    for count in (2**power for power in reversed(range(per_node.bit_length()))):
        vllm = "rollout.engine=vllm", f"rollout.vllm.tensor_parallel={count}"
        yield (*sharded, f"learner.workers={gpus}", *vllm, f"rollout.workers={gpus // count}")


def _without_needless(advice: Advice, peak: Peak, room: float) -> Advice:
    """Drop each change without which the run needs no more, or fits all the same."""
    for change in advice.changes:
        rest = tuple(other for other in advice.changes if other != change)
        gib, optional = peak(rest), change in _TUNING
        if gib is not None and (gib == advice.gib or (optional and gib <= room)):
            advice = Advice(rest, gib)
    return advice
