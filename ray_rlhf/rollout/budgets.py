"""The sampler's memory, by the tokens that rows really have: the KV cache, and trunk outputs."""

import heapq
import math
from statistics import fmean

import torch

from ray_rlhf.config.limits import USUAL_PROMPT, Limits
from ray_rlhf.config.specs import SamplerSpec
from ray_rlhf.core import hardware
from ray_rlhf.core.records import EncodedImage, Request
from ray_rlhf.models.policy import Policy
from ray_rlhf.models.recurrent.mixers import state_bytes
from ray_rlhf.rollout.kv_cache import PAGE_TOKENS, token_bytes
from ray_rlhf.rollout.rows import Row
from ray_rlhf.rollout.scheduler import READ_AHEAD
from ray_rlhf.rollout.states import slots_for

_CACHE_SHARE = 0.5  # of a GPU's free memory or of the host's, under `rollout.kv_cache_tokens: auto`
_STATE_SHARE = 0.2  # of a GPU's free memory
_ROW_SLACK = 2 * PAGE_TOKENS  # a row's pages and its prompt's each end within a page


def fitting_rows(spec: SamplerSpec, policy: Policy) -> int:
    """A hybrid's states take a GPU's memory at once. Only a training run has planned for them."""
    each = state_bytes(policy.backbone.mixers)
    if not each or spec.cache_tokens is not None or policy.model.device.type != "cuda":
        return spec.rows
    slots = _STATE_SHARE * torch.cuda.mem_get_info()[0] / each
    return max((rows for rows in range(1, spec.rows + 1) if slots_for(rows) <= slots), default=1)


class CacheBudget:
    """How many tokens the KV cache should have, up to `most`.

    A GPU's cache takes its memory at once. So under `rollout.max_new_tokens: auto` it starts with
    what short responses need, and grows between requests if they turn out longer.
    """

    def __init__(self, spec: SamplerSpec, policy: Policy, limits: Limits) -> None:
        lengths, like = spec.model.lengths, policy.model.get_input_embeddings().weight
        self.slots, self.expected = spec.rows, limits.expected
        self.grows = like.is_cuda and limits.open_ended
        self.mean_response = 0.0  # of the last request
        longest = limits.longest_in(lengths)
        if spec.cache_tokens is None:
            free = torch.cuda.mem_get_info()[0] if like.is_cuda else _host_bytes()
            fitting = _CACHE_SHARE * free / max(token_bytes(policy.backbone.layers, like), 1)
            self.most = int(min(self.slots * (1 + READ_AHEAD) * (longest + _ROW_SLACK), fitting))
        else:
            self.most = spec.cache_tokens
        self.first = self.most
        if self.grows:
            rows, prompts = spec.usual_rows, [min(lengths.longest_prompt, USUAL_PROMPT)]
            usual = self._needed(prompts * math.ceil(rows / spec.group_size), rows)
            self.first = min(max(usual, longest), self.most)

    def size_for(self, request: Request, size: int) -> int:
        """`size` is the cache's present one. It at least doubles, as CUDA graphs are made anew."""
        if not self.grows:
            return size
        count = len(request.prompts)
        rows = count if request.tasks else min(count, self.slots)  # a paused episode holds pages
        prompts = heapq.nlargest(rows, map(len, set(map(tuple, request.prompts))))
        needed = self._needed(prompts, rows)
        return size if needed <= size else max(min(max(needed, 2 * size), self.most), size)

    def note(self, response_lengths: list[int]) -> None:
        self.mean_response = fmean(response_lengths or [0])

    def _needed(self, prompts: list[int], rows: int) -> int:
        """For so many rows, which share prompts of these lengths."""
        response = max(self.expected.longest(prompts[-1]) - prompts[-1], self.mean_response)
        return sum(prompts) + rows * (math.ceil(response) + _ROW_SLACK)


class TrunkBudget:
    """Which rows keep their trunk's output, within so many `positions`.

    The first rows each reserve an `expected` response. One that grows longer takes what is left,
    or else gives its output up.
    """

    def __init__(self, rows: list[Row], positions: int, expected: int) -> None:
        self.spare, self.reserved, before = positions, dict[Row, int](), None
        for row in rows:
            response = min(row.limit, expected)
            cost = response + (
                0 if (row.prompt, row.images, row.adapter) == before else len(row.prompt)
            )
            if cost > self.spare:
                break
            self.spare, self.reserved[row] = self.spare - cost, response
            row.keeps_trunk, before = True, (row.prompt, row.images, row.adapter)

    def charge(self, finished: list[Row]) -> None:
        """Call after each step, before the finished rows' outputs are taken."""
        for row in [row for row, reserved in self.reserved.items() if len(row.ids) > reserved]:
            self.spare += self.reserved.pop(row)
            if len(row.ids) <= self.spare:
                self.spare, self.reserved[row] = self.spare - len(row.ids), len(row.ids)
            else:
                row.keeps_trunk, row.response_trunk = False, []
        for row in finished:
            if row in self.reserved:
                self.spare += self.reserved.pop(row) - len(row.ids)


class FeatureBudget:
    """Which images' features go to the learner, within so many bytes. It encodes the rest again."""

    def __init__(self, spare: int) -> None:
        self.spare, self.sent = spare, set[str]()

    def take(self, row: Row) -> tuple[EncodedImage, ...]:
        """From a finished row."""
        images, row.layout = row.layout.images if row.layout else (), None
        for image in images:
            if image.key not in self.sent and image.nbytes <= self.spare:
                self.spare -= image.nbytes
                self.sent.add(image.key)
        return tuple(image for image in images if image.key in self.sent)


def _host_bytes() -> float:
    return hardware.memory_gb(on_gpu=False) * 2**30
