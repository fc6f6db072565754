"""`rollout.workers: 0`: the learner's ranks sample, on the weights that they train."""

from contextlib import nullcontext

from ray_rlhf.models.policy import Policy
from ray_rlhf.records import Request, Response, Weights
from ray_rlhf.rollout.sampler import Sampler
from ray_rlhf.training.learner import Learner
from ray_rlhf.training.offline import OfflineLearner
from ray_rlhf.training.workers import Sampling


class Colocated(Sampling):
    def __init__(self, learner: Learner | OfflineLearner) -> None:
        super().__init__(learner.config)
        assert isinstance(learner.engine.model, Policy)
        self.learner, self.sampler = learner, Sampler(learner.config, learner.engine.model)

    def sample_chunks(self, weights: Weights, requests: list[Request]) -> list[list[Response]]:
        ranks, latest = self.learner.engine.ranks, weights.version == self.learner.step
        with nullcontext() if latest else self.learner.engine.under(weights):
            own = [self.sampler.respond(one) for one in requests[ranks.index :: ranks.count]]
        by_rank = ranks.from_all(own)
        return [by_rank[at % ranks.count][at // ranks.count] for at in range(len(requests))]
