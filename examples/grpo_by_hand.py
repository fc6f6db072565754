"""GRPO in a loop of your own: python examples/grpo_by_hand.py demo output_dir=runs/by_hand"""

import sys
from functools import partial

import torch

import ray_rlhf


def grpo_loss(advantages, reference, kl_coef, logprobs):
    losses = []
    for advantage, fixed, own in zip(advantages, reference, logprobs, strict=True):
        gap = torch.tensor(fixed) - own
        losses.append(-advantage * own + kl_coef * (gap.exp() - gap - 1))
    return torch.cat(losses).mean()


def main(config, *overrides):
    with ray_rlhf.Trainer(config, overrides) as trainer:
        settings = trainer.config
        size, kl_coef = settings.rollout.samples_per_prompt, settings.algorithm.kl_coef
        while trainer.step < settings.train.steps:
            samples = trainer.sample(trainer.batch(), n=size)
            scores = torch.tensor(trainer.score(samples)).view(-1, size)
            centred = scores - scores.mean(1, keepdim=True)
            advantages = (centred / (scores.std(1, keepdim=True) + 1e-4)).flatten()
            reference = trainer.logprobs(samples, reference=True)
            loss = partial(grpo_loss, advantages, reference, kl_coef)
            trainer.forward_backward(samples, loss=loss)
            metrics = trainer.optim_step()
            print(f"step {trainer.step}: reward {metrics['reward/mean']:.3f}")
    return trainer.output_dir


if __name__ == "__main__":
    main(*sys.argv[1:])
