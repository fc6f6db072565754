"""Expert iteration: sample, keep each prompt's best response, and fine-tune on those.

It runs in this one process, and samples from the weights that it trains.

python examples/expert_iteration.py demo output_dir=runs/expert_iteration
"""

import sys

import ray_rlhf

TRIES = 8  # for each prompt


def best_of_each_prompt(samples, scores):
    starts = range(0, len(samples), TRIES)
    rows = [max(range(start, start + TRIES), key=scores.__getitem__) for start in starts]
    return [samples[row] for row in rows]


def main(config, *overrides):
    one_model = ["cluster.inline=true", "rollout.workers=0"]
    with ray_rlhf.Trainer(config, [*one_model, *overrides]) as trainer:
        print(f"held-out reward before: {trainer.evaluate()['eval/reward']:.3f}")
        while trainer.step < trainer.config.train.steps:
            samples = trainer.sample(trainer.batch(), n=TRIES)
            trainer.forward_backward(best_of_each_prompt(samples, trainer.score(samples)))
            metrics = trainer.optim_step()
            print(f"step {trainer.step}: reward {metrics['reward/mean']:.3f}")
        print(f"held-out reward after: {trainer.evaluate()['eval/reward']:.3f}")
    return trainer.output_dir


if __name__ == "__main__":
    main(*sys.argv[1:])
