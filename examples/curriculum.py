"""A curriculum by pass rate: train most on the prompts that the model passes about half the time.

A prompt that is always passed, or never, gives GRPO nothing to compare.

python examples/curriculum.py demo output_dir=runs/curriculum
"""

import sys
from statistics import fmean

import numpy as np

import ray_rlhf

PASS_MARK = 0.5
OPENINGS = ["The film was", "I did not like", "The worst part was", "Sadly,", "What a", "The plot"]
ROWS = [{"prompt": opening} for opening in OPENINGS]


def main(config, *overrides, rows=ROWS):
    pass_rates, random = np.full(len(rows), 0.5), np.random.default_rng(0)
    with ray_rlhf.Trainer(config, overrides) as trainer:
        size = trainer.config.rollout.samples_per_prompt
        while trainer.step < trainer.config.train.steps:
            interest = pass_rates * (1 - pass_rates) + 0.01
            count = trainer.config.train.batch_size // size
            chosen = random.choice(len(rows), count, p=interest / interest.sum())

            samples = trainer.sample([rows[row] for row in chosen], n=size)
            scores = trainer.score(samples)
            trainer.learn(samples, scores)

            for group, row in enumerate(chosen):
                own = scores[group * size : (group + 1) * size]
                passed = fmean(score >= PASS_MARK for score in own)
                pass_rates[row] = (pass_rates[row] + passed) / 2
            print(f"step {trainer.step}: pass rates {pass_rates.round(2)}")
    return trainer.output_dir


if __name__ == "__main__":
    main(*sys.argv[1:])
