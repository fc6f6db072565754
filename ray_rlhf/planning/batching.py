"""Which of a sweep's trials can share one set of workers, and how many of them fit."""

from dataclasses import dataclass, replace
from typing import Any

from ray_rlhf.config.base import not_auto, only_auto, with_values
from ray_rlhf.config.fields import flatten, settings_but
from ray_rlhf.config.settings import Config
from ray_rlhf.core.hardware import Hardware
from ray_rlhf.planning.memory import Estimator
from ray_rlhf.planning.plan import Plan
from ray_rlhf.planning.sizing import fit_to_hardware, fits_in_memory

MOST_TRIALS = 8  # under `auto`. Each row multiplies by every adapter of its batch
_MOST_CPU_ROWS = 256
# A batch's trials may differ in these. All else decides the base, the sampler or the workers.
_FREE = (
    *("output_dir", "seed", "train", "algorithm", "data", "eval", "tracking", "callbacks"),
    *(f"lora.{name}" for name in ("rank", "alpha", "scaling", "init")),
    "model.num_layers_unfrozen",
    *(f"rollout.{name}" for name in ("temperature", "samples_per_prompt", "cache_gb")),
    *(f"rollout.{name}" for name in ("chunk_size", "kv_cache_tokens", "compile")),
    *(
        f"learner.{name}"
        for name in ("micro_batch_tokens", "activations", "compression", "compile")
    ),
)
_OF_THE_HOST = ("learner.micro_batch_tokens", "learner.activations")  # if they are `auto`


def why_in_turn(config: Config) -> str | None:
    """Why a trial cannot be in a batch, if it cannot."""
    lora, rollout = config.lora, config.rollout
    if not config.online:
        return "an offline method does not sample at each step"
    if not lora or lora.expert_rank or lora.corrects or lora.init_from:
        return "a batch mixes only LoRA adapters on linear layers that start at zero"
    if config.env:
        return "episodes are not batched"
    if rollout.engine != "native":
        return "only the built-in sampler mixes adapters"
    if rollout.max_staleness:
        return "rollout.max_staleness already overlaps sampling with learning"
    if config.learner.zero_stage == 3:
        return "under ZeRO-3 each trial shards a base of its own"
    return None


@dataclass(frozen=True)
class BatchPlan:
    """`host` is resolved. It is a run as deep and wide as any trial, with all their samples."""

    host: Plan
    size: int
    shared: dict[str, Any]  # what every trial must have
    hardware: Hardware
    gpus: int

    def takes(self, plan: Plan) -> bool:
        config, host = plan.config, self.host.config
        if why_in_turn(config) or _shared(plan, self.hardware, self.gpus) != self.shared:
            return False
        return _rank(config) <= _rank(host) and _depth(config) <= _depth(host)

    def of_trial(self, plan: Plan) -> Plan:
        """Resolved, with the learner's sizes that leave room for the whole batch."""
        resolved, host = (
            plan.resolved(self.hardware, self.gpus),
            flatten(self.host.config.model_dump()),
        )
        sizes = only_auto(plan.config, {name: host[name] for name in _OF_THE_HOST})
        config = with_values(resolved.config, sizes)
        return replace(resolved, config=config, choices=resolved.choices | sizes)


def plan_batch(
    first: Plan, others: list[Plan], most: int, forced: bool, hardware: Hardware, gpus: int
) -> BatchPlan | None:
    """For `first`, and for trials like the `others`, which cover every value of the space.

    Unless it is `forced` to hold `most` trials, it holds those that fit in memory without making
    the learner recompute its activations. None if that is only one.
    """
    if most < 2 or why_in_turn(first.config):
        return None
    shared = _shared(first, hardware, gpus)
    largest = _largest(first, [own for own in others if not why_in_turn(own.config)])
    estimate = None if forced else Estimator(largest.resolved(hardware, gpus))
    if estimate and not estimate.has_paged_cache(estimate.plan.config):
        return None
    alone = fit_to_hardware(largest, hardware, gpus, estimate).config.learner.activations
    for size in range(most, 1, -1):
        host = _for_trials(largest, size, hardware)
        own = estimate and estimate.for_plan(host.resolved(hardware, gpus))
        host = fit_to_hardware(host, hardware, gpus, own)
        as_fast = host.config.learner.activations == alone
        if not own or (as_fast and fits_in_memory(host.config, own, hardware, gpus)):
            return BatchPlan(host, size, shared, hardware, gpus)
    return None


def _shared(plan: Plan, hardware: Hardware, gpus: int) -> dict[str, Any]:
    kept = settings_but(plan.resolved(hardware, gpus).config, _FREE)
    return kept | {"limits": plan.limits, "longest prompt": plan.data.longest_prompt}


def _largest(first: Plan, others: list[Plan]) -> Plan:
    """`first`, with the most blocks, the highest rank and the largest batch of them all."""
    plans = [first, *others]
    deepest = max(plans, key=lambda plan: _depth(plan.config))
    rank = max(_rank(plan.config) for plan in plans)
    values = {
        "model.num_layers_unfrozen": deepest.config.model.num_layers_unfrozen,
        "lora.rank": rank,
        "train.batch_size": max(plan.config.train.batch_size for plan in plans),
    }
    trainable = deepest.trainable_size * rank // _rank(deepest.config)
    config = with_values(first.config, values)
    return replace(
        first, config=config, trainable_size=trainable, trained_width=deepest.trained_width
    )


def _for_trials(largest: Plan, size: int, hardware: Hardware) -> Plan:
    """Its `trainable_size` counts every trial's adapter and its own, for the memory's estimate."""
    batch = largest.config.train.batch_size
    values: dict[str, Any] = {"train.batch_size": size * batch, "learner.compile": False}
    if not hardware.cuda:
        alone = not_auto(largest.resolved(hardware, 0).config.rollout.chunk_size)
        rows = max(min(size * min(batch, alone), _MOST_CPU_ROWS), alone)
        values |= only_auto(largest.config, {"rollout.chunk_size": rows})
    config = with_values(largest.config, values)
    return replace(largest, config=config, trainable_size=largest.trainable_size * (size + 1))


def _rank(config: Config) -> int:
    return config.lora.rank if config.lora else 0


def _depth(config: Config) -> float:
    unfrozen = config.model.num_layers_unfrozen
    return float("inf") if unfrozen == -1 else unfrozen
