"""`rollout.workers: 0`: the learner's ranks sample, on the weights that they train."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace

from ray_rlhf.config.specs import SamplerSpec
from ray_rlhf.records import Finished, Request, Weights
from ray_rlhf.rollout.protocol import in_chunks
from ray_rlhf.rollout.sampler import NativeSampler
from ray_rlhf.training.failures import raising_together
from ray_rlhf.training.learner import Learner


class ColocatedSamplers:
    """Each rank samples its own request, and then the ranks all-gather the responses."""

    def __init__(self, learner: Learner, spec: SamplerSpec) -> None:
        self.learner, self.ranks = learner, learner.engine.ranks
        self.sampler = NativeSampler(spec, learner.policy)
        self.sampler_count = self.ranks.world_size

    def start_sampling(
        self, weights: Weights, requests: list[Request], size: int
    ) -> list[Iterator[Finished]]:
        """A trunk output stays on the rank that computed it, until another rank fetches it."""
        rank = self.ranks.rank
        stream = self._sample(weights, requests[rank : rank + 1], size)
        if self.ranks.world_size == 1 and weights.version == self.learner.step:
            return [stream]
        with raising_together(self.ranks):
            own = list(stream)
        light = [
            replace(
                chunk, responses={n: one.with_trunk(None) for n, one in chunk.responses.items()}
            )
            for chunk in own
        ]
        by_rank = self.ranks.all_gather(light)
        by_rank[rank] = own
        return list(map(iter, by_rank))

    def close(self) -> None:
        self.sampler.close()

    def _sample(self, weights: Weights, requests: list[Request], size: int) -> Iterator[Finished]:
        with closing(ExitStack()) as stack:  # the latest weights return even after an error
            if weights.version != self.learner.step:
                stack.enter_context(self.learner.engine.using(weights))
            for request in requests:
                yield from in_chunks(self.sampler, request, size)
