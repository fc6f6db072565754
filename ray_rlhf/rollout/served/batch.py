"""A batch that rows of several models join and leave at any time, where one may fail alone."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ray_rlhf.core.errors import first_line
from ray_rlhf.models import rope
from ray_rlhf.models.policy import Policy
from ray_rlhf.rollout.engine import EngineSpec
from ray_rlhf.rollout.rows import Row, StopCriteria
from ray_rlhf.rollout.served.lanes import Lane, PaddedLane, PagedLane
from ray_rlhf.rollout.served.shared_base import Adapter, install_adapters
from ray_rlhf.text.detokenizer import Detokenizer

logger = logging.getLogger(__name__)


@dataclass(eq=False, kw_only=True)
class ServedRow(Row):
    stop_criteria: StopCriteria  # its own model's
    most: int  # tokens in all. Its `limit` is lower while it decodes up to one of the `bounds`
    failure: str = ""


class _OwnCriteria(StopCriteria):
    def append(self, row: Row, token: int, logprob: float, kept: int = 0) -> None:
        assert isinstance(row, ServedRow)
        if math.isnan(logprob):
            row.failure, row.ended = "the model's logits are not finite", True
        else:
            row.stop_criteria.append(row, token, logprob, kept)


class ServedBatch:
    """A row's `adapter` is its index in `adapters`. With none, all rows sample from the policy."""

    @torch.no_grad()
    def __init__(self, policy: Policy, adapters: list[Adapter], spec: EngineSpec) -> None:
        self.backbone, self.slots = policy.backbone, spec.rows
        criteria = _OwnCriteria((), Detokenizer(policy.base.tokenizer))
        roles = install_adapters(policy, adapters) if adapters else [policy.switch.active]
        self.padded = PaddedLane(policy, criteria, roles, spec.rows)
        self.paged = PagedLane(policy, criteria, adapters, spec) if self.backbone.layers else None
        # As in the sampler: a row is prefilled again where the model's computation changes.
        self.bounds = rope.short_limit(policy.model) + 1, self.backbone.longest_packed, math.inf
        self.rows: dict[ServedRow, Lane] = {}

    def add(self, row: ServedRow) -> None:
        bound = min(bound for bound in self.bounds if bound > len(row.prompt) + len(row.ids))
        row.limit = int(min(bound - len(row.prompt), row.most))
        packs = self.backbone.packs(len(row.prompt) + row.limit)
        self.rows[row] = self.paged if self.paged and packs else self.padded
        self.rows[row].add(row)

    def remove(self, row: ServedRow) -> None:
        if lane := self.rows.pop(row, None):
            lane.remove(row)

    @torch.no_grad()
    def step(self) -> list[ServedRow]:
        """Decode up to the next host sync. Returns the rows that have finished or failed."""
        for lane in dict.fromkeys(self.rows.values()):
            self._step(lane)
        finished = []
        for row in [row for row in self.rows if not row.room]:
            self.remove(row)
            if row.ended or row.limit == row.most:
                finished.append(row)
            else:
                self.add(row)
        return finished

    def _step(self, lane: Lane) -> None:
        failure = _attempt(lane)
        rows = [row for row, own in self.rows.items() if own is lane]
        suspects = [row for row in rows if row.failure]
        if failure:
            started = lane.started
            suspects += [row for row in rows if row.room and row in started] or rows[:1]
        if suspects:
            self._try_alone(lane, dict.fromkeys(suspects))
            if failure and not any(row.failure for row in rows):  # as when memory runs out
                lane.slots = max(min(lane.slots, len(suspects)) // 2, 1)
            for row in rows:
                if row.room:
                    lane.add(row)
        elif not any(row.room for row in rows):
            lane.slots = self.slots

    def _try_alone(self, lane: Lane, suspects: Iterable[ServedRow]) -> None:
        """Only a row that also fails alone has failed. This empties the lane.

        An exception does not say whose it is, and a prompt's NaNs reach the others of its prefill.
        """
        for row in suspects:
            if row.failure:
                row.failure, row.ended = "", False
            lane.clear()
            if row.room:
                lane.add(row)
                if failure := _attempt(lane):
                    row.failure, row.ended = failure, True
        lane.clear()


def _attempt(lane: Lane) -> str:
    """Take a step. Returns why it failed, if it did."""
    try:
        lane.step()
    except Exception as error:  # a model's own code fails in many ways
        logger.info("a step failed", exc_info=True)
        return f"{type(error).__name__}: {first_line(error)}"
    return ""
