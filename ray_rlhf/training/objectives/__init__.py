"""The offline methods. Each is the `Objective` in the module that has its name."""

from ray_rlhf.importing import implementation
from ray_rlhf.training.objectives.base import Objective
from ray_rlhf.training.reading import Reader


def build(reader: Reader) -> Objective:
    return implementation(f"{__name__}.{reader.model.config.algorithm.name}", Objective)(reader)
