"""A search under your own Ray Tune `Tuner`, in which ASHA stops the weak trials.

python examples/tune_tuner.py demo train.steps=24 eval.every=4 output_dir=runs/tuned
"""

import os
import sys
from pathlib import Path

import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler

import ray_rlhf

SPACE = {"lora.rank": tune.choice([1, 4, 16]), "train.learning_rate": tune.loguniform(1e-4, 5e-3)}


class Trial(tune.Trainable):
    """A class, because Tune waits for its `cleanup`. A function that it stops is killed at once."""

    def setup(self, config, base, folder):
        own = {"output_dir": f"{folder}/{self.trial_id}"}
        overrides = [f"{key}={value}" for key, value in (config | own).items()]
        self.trainer = ray_rlhf.Trainer(base, overrides)

    def step(self):
        trainer, settings = self.trainer, self.trainer.config
        last = settings.train.steps
        for _ in range(min(settings.eval.every or last, last - trainer.step)):
            trainer.learn(trainer.sample(trainer.batch()))
        metrics, done = trainer.evaluate(), trainer.step == last
        trainer.save()
        if done:
            trainer.close()
        return metrics | {"step": trainer.step, "run": str(trainer.output_dir), "done": done}

    def cleanup(self):
        self.trainer.close()


def main(config, *overrides, space=SPACE, samples=6):
    # Each trial has a working directory of its own, so paths are made absolute here.
    base = ray_rlhf.load_config(config, overrides)
    folder = base.output_dir if "://" in base.output_dir else str(Path(base.output_dir).resolve())
    gpus = torch.cuda.device_count()
    resources = {"cpu": 1, "gpu": min(gpus, 1)}
    tuner = tune.Tuner(
        tune.with_resources(tune.with_parameters(Trial, base=base, folder=folder), resources),
        param_space=space,
        tune_config=tune.TuneConfig(
            metric="eval/reward",
            mode="max",
            num_samples=samples,
            scheduler=ASHAScheduler(grace_period=1, reduction_factor=2),  # counts evaluations
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=folder,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),  # a run has its own
        ),
    )
    # Like `ray.init`, but a Ray that it has to start stays on loopback and reports to nobody.
    with ray_rlhf.ray_session(base.cluster.address, os.cpu_count(), gpus):
        results = tuner.fit()
    print(f"The best run is {results.get_best_result().metrics['run']}")
    return results


if __name__ == "__main__":
    main(*sys.argv[1:])
