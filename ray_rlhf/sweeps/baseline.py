"""The evaluation before training, which most of a sweep's trials have in common."""

import json
from collections.abc import Callable

from ray_rlhf.config.fields import settings_but
from ray_rlhf.config.settings import Config
from ray_rlhf.driver.evaluation import Evaluation

_OF_TRAINING = ("output_dir", "train", "learner", "tracking", "callbacks", "rollout.compile")
_OF_THE_ADAPTER = ("lora", "model.num_layers_unfrozen")


class Baselines:
    """Trials whose untrained models are the same, and are measured alike, share one evaluation."""

    def __init__(self) -> None:
        self._known: dict[str, Evaluation] = {}

    def of(self, config: Config, evaluate: Callable[[], Evaluation]) -> Evaluation:
        """`config` is resolved."""
        if (key := _key(config)) not in self._known:
            self._known[key] = evaluate()
        return self._known[key]


def _key(config: Config) -> str:
    ignored, lora = list(_OF_TRAINING), config.lora
    if not (lora and (lora.corrects or lora.init_from)):
        ignored += _OF_THE_ADAPTER
    if config.online and not config.distills and config.algorithm.name != "custom":
        ignored += "algorithm", "seed", "rollout.samples_per_prompt", "rollout.temperature"
    return json.dumps([settings_but(config, ignored), config.eval_seed, config.train.log_samples])
