"""Running a model over many rows, in micro-batches that are sharded among the ranks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ray_rlhf.core.records import Sample, Tokens, TrunkOutput
from ray_rlhf.models.batching import length_mask
from ray_rlhf.text.prefixes import Ids
from ray_rlhf.training.collectives import SINGLE_RANK, MicroBatch, Ranks


class PaddedOutputs(NamedTuple):
    """As in `Outputs`, but each is [samples, length]."""

    logprobs: Tensor
    values: Tensor
    log_mass: Tensor


class Piece(NamedTuple):
    """One sequence of a sample. Only an agent's episode has more than one."""

    row: int  # the sample's
    columns: slice  # its scored tokens, among the sample's
    tokens: Tokens


class PieceBatch(NamedTuple):
    pieces: list[Piece]
    weight: int  # as in `MicroBatch`

    @property
    def sequences(self) -> list[Tokens]:
        return [piece.tokens for piece in self.pieces]


@dataclass(frozen=True)
class ModelRunner:
    """Samples in; this rank's micro-batches, or every sample's log-probs and values, out."""

    model: Any
    forward: Callable[..., Any]  # the model itself, or `Engine.forward` during training
    ranks: Ranks = SINGLE_RANK

    def micro_batches(
        self, rows: Iterable[int], lengths: Sequence[int], prompts: Sequence[Ids] = ()
    ) -> list[MicroBatch]:
        budget = self.model.spec.micro_batch_tokens
        return self.ranks.shard(rows, lengths, budget, prompts)

    def sample_batches(self, rows: Iterable[int], samples: list[Sample]) -> list[PieceBatch]:
        """This rank's micro-batches. It also fetches their trunk outputs from the other ranks."""
        # Sorted, so that every pass over these rows has the same batches, and rounds alike.
        pieces, backbone = pieces_of(samples, sorted(rows)), self.model.backbone
        lengths = [len(piece.tokens.ids) for piece in pieces]
        prompts = [self.model.shared_prefix(piece.tokens) for piece in pieces]
        packs = backbone.packs(max(lengths))
        batches = self.micro_batches(range(len(pieces)), lengths, prompts if packs else ())
        has_trunks = backbone.replays or backbone.seq2seq or any(own.images for *_, own in pieces)
        if self.ranks.world_size > 1 and has_trunks:
            own = (pieces[index].row for batch in batches for index in batch.rows)
            fetch_trunks(self.ranks, samples, own)
            pieces = pieces_of(samples, dict.fromkeys(piece.row for piece in pieces))
        return [PieceBatch([pieces[index] for index in own], weight) for own, weight in batches]

    @torch.no_grad()
    def compute_logprobs(
        self, samples: list[Sample], rows: Iterable[int] | None = None, **options: bool
    ) -> PaddedOutputs:
        """The responses' outputs, on every rank.

        If `rows` are given, the other rows are zeros. `options` are those of `Policy.forward`.
        """
        rows = range(len(samples)) if rows is None else rows
        mask = response_mask(samples)
        padded = torch.zeros(len(PaddedOutputs._fields), *mask.shape)
        for batch in self.sample_batches(rows, samples):
            outputs = self.forward(batch.sequences, **options)
            for name, whole in zip(PaddedOutputs._fields, padded, strict=True):
                if batch.weight and (part := getattr(outputs, name)) is not None:
                    scatter(whole, batch.pieces, part)
        self.ranks.all_reduce(padded)
        return PaddedOutputs(*padded)

    def teacher_logprobs(self, samples: list[Sample], from_scorer: list[list[float]]) -> Tensor:
        """[samples, length]. If the scorer gave none, the teacher is an adapter of this model."""
        if from_scorer:
            return _padded(from_scorer)
        return self.compute_logprobs(samples, teacher=True)[0]

    @torch.no_grad()
    def log_ratios(self, sequences: list[Tokens]) -> Tensor:
        """[sequences]: the policy's log-prob of each response, less the reference's."""
        sums, lengths = torch.zeros(len(sequences)), [len(sequence.ids) for sequence in sequences]
        for rows, weight in self.micro_batches(range(len(sequences)), lengths):
            own = [sequences[row] for row in rows]
            with self.model.after_reference(own) as reference:
                gaps = (self.forward(own).logprobs - reference).cpu()
            if weight:
                parts = gaps.split([len(sequence.scored) for sequence in own])
                sums[rows] = torch.stack([part.sum() for part in parts])
        self.ranks.all_reduce(sums)
        return sums


def response_mask(samples: list[Sample]) -> Tensor:
    """[samples, length]. A row has only the policy's own tokens, and none of an observation."""
    return length_mask([sample.response.length for sample in samples])


def rollout_logprobs(samples: list[Sample]) -> Tensor:
    """[samples, length]: the log-probs that the sampler reported."""
    return _padded([sample.response.logprobs for sample in samples])


def _padded(rows: list[list[float]]) -> Tensor:
    mask = length_mask([len(row) for row in rows])
    values = torch.tensor([value for row in rows for value in row])
    return torch.zeros(mask.shape).masked_scatter(mask, values)


def pieces_of(samples: list[Sample], rows: Iterable[int]) -> list[Piece]:
    pieces = []
    for row in rows:
        end = 0
        for tokens in samples[row].sequences:
            start, end = end, end + len(tokens.scored)
            pieces.append(Piece(row, slice(start, end), tokens))
    return pieces


def gather(padded: Tensor, pieces: list[Piece]) -> Tensor:
    """[tokens]: the pieces' values in a tensor of [samples, length]."""
    return torch.cat([padded[piece.row, piece.columns] for piece in pieces])


def scatter(padded: Tensor, pieces: list[Piece], per_token: Tensor) -> None:
    """The reverse of `gather`."""
    parts = per_token.detach().cpu().split([len(piece.tokens.scored) for piece in pieces])
    for piece, part in zip(pieces, parts, strict=True):
        padded[piece.row, piece.columns] = part


def fetch_trunks(ranks: Ranks, samples: list[Sample], rows: Iterable[int]) -> None:
    """Every rank calls this with its own rows, and their entries in `samples` are replaced.

    A shared prefix is sent once, and not at all to a rank that already has that prompt.
    """
    held = {
        row: sample.response.trunk for row, sample in enumerate(samples) if sample.response.trunk
    }
    keys = [(tuple(sample.prompt.ids), sample.tokens.images) for sample in samples]
    prompts = {keys[row]: trunk.prompt for row, trunk in held.items() if trunk.prompt}
    wanted = {row: keys[row] in prompts for row in rows if row not in held}
    everyone = ranks.all_gather((wanted, list(held)))
    holders = {row: rank for rank, (_, own) in reversed(list(enumerate(everyone))) for row in own}

    def outputs_for(asked: dict[int, bool]) -> dict[int, TrunkOutput]:
        return {
            row: replace(held[row], prompt=()) if has_prompt else held[row]
            for row, has_prompt in asked.items()
            if holders.get(row) == ranks.rank
        }

    for source in sorted({holders[row] for asked, _ in everyone for row in asked.keys() & holders}):
        outgoing = [outputs_for(asked) for asked, _ in everyone] if source == ranks.rank else None
        for row, trunk in ranks.scatter(outgoing, source).items():
            prompt = prompts[keys[row]] = prompts.get(keys[row]) or trunk.prompt
            samples[row] = samples[row].with_trunk(replace(trunk, prompt=prompt))
