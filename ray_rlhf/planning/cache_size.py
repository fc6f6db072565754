"""How many tokens a sampler's KV cache needs."""

import heapq
import math

from ray_rlhf.config.base import not_auto
from ray_rlhf.config.limits import Limits
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import InputError
from ray_rlhf.data.tokenized import TokenizedData
from ray_rlhf.rollout.kv_cache import PAGE_TOKENS, pages_for
from ray_rlhf.text.prefixes import common_length

_ROW_PAGES = 2  # beyond its tokens: a row's pages and its prompt's each end within a page
_MOST_PROMPTS = 4096


class CacheDemand:
    """The least and the most that a run's sampling can need, in training or in evaluation."""

    def __init__(
        self, config: Config, data: TokenizedData, limits: Limits, assumed: int | None = None
    ) -> None:
        """With `assumed`, every prompt has so many tokens, and starts unlike the others."""
        self.limits, self.longest_prompt = limits, assumed or data.longest_prompt
        trained_on = (prompt.ids for prompt in data.train) if config.online and not assumed else ()
        prompts = heapq.nlargest(_MOST_PROMPTS, trained_on, key=len)
        self.train_lengths = [assumed] if assumed and config.online else [*map(len, prompts)]
        # The prefix that a step's longest prompts all share.
        step = prompts[: config.prompts_per_step]
        self.prefix = common_length(tuple(min(step)), tuple(max(step))) if step else 0
        # Each set is evaluated by itself.
        self.held_out_sets = [
            sorted((assumed or len(prompt.ids) for prompt in rows.prompts), reverse=True)
            for rows in data.held_out.by_prefix().values()
        ]
        if assumed and config.data.holds_out and not data.held_out:  # they were not read
            self.held_out_sets = [[assumed] * (config.eval.max_rows or _MOST_PROMPTS)]

    def least(self) -> int:
        """With this many tokens, the longest row can be sampled alone."""
        return _whole_pages(self.limits.longest(self.longest_prompt))

    def worst_case(self, config: Config, limits: Limits) -> int:
        """With this many, no row within these `limits` ever waits for pages."""
        most = self.least()
        for lengths, group, samples in self._batches(config):
            rows = min(not_auto(config.rollout.chunk_size), samples)
            if config.env:  # an episode keeps its pages while it waits for a tool
                tokens = samples * (limits.longest(lengths[0]) + _ROW_PAGES * PAGE_TOKENS)
            else:  # each running row may be the last of its group, which holds its prompt
                groups = min(math.ceil(samples / group), rows)
                prompts = sum(lengths[n % len(lengths)] for n in range(groups))
                tokens = prompts + rows * (limits.response + _ROW_PAGES * PAGE_TOKENS)
            most = max(most, _whole_pages(tokens))
        return most

    def rows(self, config: Config) -> int:
        """The most that one sampler decodes at once."""
        samples = max((samples for *_, samples in self._batches(config)), default=1)
        return min(not_auto(config.rollout.chunk_size), samples)

    def _batches(self, config: Config) -> list[tuple[list[int], int, int]]:
        """The longest prompts' lengths, the size of a group, and one sampler's share of samples."""
        samplers = not_auto(config.rollout.workers) or not_auto(config.learner.workers)
        repeats, batch = config.eval.samples_per_prompt, config.train.batch_size
        batches = [(lengths, repeats, repeats * len(lengths)) for lengths in self.held_out_sets]
        batches.append((self.train_lengths[:batch], config.group_size, batch))
        return [
            (lengths, group, math.ceil(samples / samplers))
            for lengths, group, samples in batches
            if lengths
        ]


def check_cache_size(config: Config, longest_prompt: int, limits: Limits) -> None:
    """Refuse a `rollout.kv_cache_tokens` that cannot hold the run's longest row."""
    given = config.rollout.kv_cache_tokens
    if given == "auto" or config.rollout.engine != "native":
        return
    if given < (longest := limits.longest(longest_prompt)):
        room = limits.room(longest_prompt)
        parts = f"a prompt of {longest_prompt} and rollout.max_new_tokens of {room}"
        raise InputError(
            f"rollout.kv_cache_tokens is {given}, but the longest row may have {longest} tokens "
            f"({'env.max_tokens' if config.env else parts}); raise it, or set it to auto"
        )


def _whole_pages(tokens: int) -> int:
    return pages_for(tokens) * PAGE_TOKENS
