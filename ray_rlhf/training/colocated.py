"""`rollout.workers: 0`: the learner's ranks sample, on the weights that they train."""

from collections.abc import Iterator
from contextlib import nullcontext

from ray_rlhf.models.policy import Policy
from ray_rlhf.records import Finished, Request, Weights
from ray_rlhf.rollout.protocol import in_chunks
from ray_rlhf.rollout.sampler import NativeSampler
from ray_rlhf.training.learner import Learner
from ray_rlhf.training.offline import OfflineLearner
from ray_rlhf.training.workers import Sampling


class Colocated(Sampling):
    def __init__(self, learner: Learner | OfflineLearner) -> None:
        super().__init__(learner.config)
        assert isinstance(learner.engine.model, Policy)
        self.learner, self.ranks = learner, learner.engine.ranks
        self.sampler, self.samplers = (
            NativeSampler(learner.config, learner.engine.model),
            self.ranks.count,
        )

    def start_sampling(
        self, weights: Weights, requests: list[Request], size: int
    ) -> list[Iterator[Finished]]:
        """A trunk's output stays on the rank that computed it, until another asks for it."""
        index = self.ranks.index
        stream = self._sample(weights, requests[index : index + 1], size)
        if self.ranks.count == 1:
            return [stream]
        own = list(stream)
        by_rank = self.ranks.from_all(list(map(_without_trunks, own)))
        by_rank[index] = own
        return list(map(iter, by_rank))

    def _sample(self, weights: Weights, requests: list[Request], size: int) -> Iterator[Finished]:
        latest = weights.version == self.learner.step
        with nullcontext() if latest else self.learner.engine.under(weights):
            for request in requests:
                yield from in_chunks(self.sampler, request, size)
        self.sampler.release()


def _without_trunks(finished: Finished) -> Finished:
    responses = {index: one.with_trunk(None) for index, one in finished.responses.items()}
    return Finished(responses, finished.decode_steps)
