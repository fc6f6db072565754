"""Giving an offline step's examples their trunk's output, which is computed only once."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from torch import Tensor

from ray_rlhf.core.records import Tokens, TrainingExample
from ray_rlhf.models import rope
from ray_rlhf.models.frozen_cache import CachedTrunk
from ray_rlhf.models.policy import Policy
from ray_rlhf.text.prefixes import common_length


def with_trunks(
    policy: Policy, examples: list[TrainingExample], step: int | None
) -> list[TrainingExample]:
    """For one micro-batch. The outputs at a sweep's other depths are kept in the same pass.

    On a CPU each example is computed by itself. Its result then does not depend on its first batch,
    so a resumed run repeats an unbroken one bit for bit. That starts after the first epoch, so an
    extended run equals a longer one too. An evaluation has no `step`.
    """
    cache, depth = policy.frozen_cache, policy.spec.base.num_layers_unfrozen
    on_cpu, first_epoch = policy.model.device.type == "cpu", policy.spec.first_epoch
    waits = on_cpu and first_epoch and (step or 0) <= first_epoch
    if waits or not (cache and policy.backbone.replays):
        return examples
    found = [cache.get(depth, example.sequences) for example in examples]
    missing = [row for row, pieces in enumerate(found) if pieces is None]
    depths = [depth] if cache.is_full else list({depth, *policy.spec.cached_depths})
    for rows in [[row] for row in missing] if on_cpu else [missing]:
        sequences = [sequence for row in rows for sequence in examples[row].sequences]
        for own, outputs in policy.trunk_outputs(sequences, depths).items() if rows else ():
            left = iter(outputs)
            for row in rows:
                pieces = _pieces(examples[row].sequences, left, rope.short_limit(policy.model))
                cache.put(own, examples[row].sequences, pieces)
                found[row] = pieces if own == depth else found[row]
    return [_with_pieces(*pair) for pair in zip(examples, found, strict=True)]


def _pieces(sequences: list[Tokens], outputs: Iterator[Tensor], short: float) -> list[Tensor]:
    """What the sequences have in common, and then the rest of each.

    Under longrope, one of over `short` tokens has nothing in common with a shorter one.
    """
    own = list(islice(outputs, len(sequences)))
    shared = min(*map(len, own), common_length(sequences[0].prompt, sequences[-1].prompt))
    if len({len(output) > short for output in own}) > 1:
        shared = 0
    return [own[0][:shared], *(output[shared:] for output in own)]


def _with_pieces(example: TrainingExample, pieces: list[Tensor] | None) -> TrainingExample:
    assert pieces
    pairs = zip(example.sequences, pieces[1:], strict=True)
    sequences = [
        replace(own, trunk=CachedTrunk((pieces[0],), rest, None, source=own)) for own, rest in pairs
    ]
    return replace(example, sequences=sequences)
