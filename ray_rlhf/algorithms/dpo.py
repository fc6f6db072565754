"""DPO (Rafailov et al. 2023), and the preference losses IPO, SimPO and ORPO."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ray_rlhf.algorithms.base import Loss
from ray_rlhf.algorithms.losses import bradley_terry_loss
from ray_rlhf.algorithms.offline import scored_lengths
from ray_rlhf.algorithms.reference import ReferenceAlgorithm
from ray_rlhf.config.algorithms import DPOSettings
from ray_rlhf.core.records import TrainingExample


class DPO(ReferenceAlgorithm):
    def loss(self, examples: list[TrainingExample]) -> Loss:
        compares = self.settings.loss in ("sigmoid", "ipo")
        sums = self.log_ratios(examples) if compares else self.logprobs(examples)
        lengths = sums.new_tensor(scored_lengths(examples)).view(-1, 2).clamp(min=1)
        return preference_loss(sums, lengths, self.settings)


def preference_loss(sums: Tensor, lengths: Tensor, settings: DPOSettings) -> Loss:
    """Both are [pairs, 2], chosen first.

    `sums` are the responses' log-probs, less the reference's if the loss has one.
    """
    beta, means = settings.beta, sums / lengths
    if settings.loss == "sigmoid":
        return Loss(*bradley_terry_loss(beta * sums))
    if settings.loss == "orpo":
        log_odds = means - torch.log(-means.clamp(max=-1e-7).expm1())
        loss, metrics = bradley_terry_loss(log_odds)
        return Loss(-means[:, 0] + beta * loss, metrics | {"loss/lm": -means[:, 0]})
    _, metrics = bradley_terry_loss(beta * means)
    if settings.loss == "ipo":
        return Loss((means[:, 0] - means[:, 1] - 1 / (2 * beta)).square(), metrics)
    return Loss(-logsigmoid(metrics["margin"] - settings.simpo_gamma), metrics)
