"""What a frozen base has computed for a data set's rows: the trunk's output, and the reference's
log-probs. Later epochs read them, and so do a sweep's later trials on the same workers.
"""

import hashlib
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from ray_rlhf.core.records import Tokens, TrunkOutput


@dataclass(frozen=True)
class CachedTrunk(TrunkOutput):
    """It knows its sequence, since a user's algorithm may make other sequences from that one."""

    source: Tokens = field(kw_only=True)


def without_stale_trunk(sequence: Tokens) -> Tokens:
    if not isinstance(sequence.trunk, CachedTrunk):
        return sequence
    bare = replace(sequence, trunk=None)
    return sequence if bare == sequence.trunk.source else bare


class FrozenCache:
    """Tensors in the host's memory, up to `most` bytes.

    When full, it keeps what it has: rows come again in a cycle, so no later one is worth more.
    """

    def __init__(self, most: int) -> None:
        self.spare, self.is_full = most, False
        self._kept: dict[Hashable, list[Tensor]] = {}

    def get(self, what: Hashable, sequences: Sequence[Tokens]) -> list[Tensor] | None:
        return self._kept.get((what, _digest(sequences)))

    def put(self, what: Hashable, sequences: Sequence[Tokens], tensors: list[Tensor]) -> None:
        key, size = (what, _digest(sequences)), sum(tensor.nbytes for tensor in tensors)
        self.is_full |= size > self.spare
        if not self.is_full and key not in self._kept:
            self._kept[key] = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
            self.spare -= size


def _digest(sequences: Sequence[Tokens]) -> bytes:
    digest = hashlib.sha256()
    for own in sequences:
        digest.update(repr((len(own.ids), own.spans, [image.key for image in own.images])).encode())
        digest.update(array("q", own.ids))
    return digest.digest()
