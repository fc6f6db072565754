"""Whether a run is long enough to repay torch.compile.

The answer follows from the settings and the data, and never from a clock, so a resumed run rounds
as it did before.
"""

import math
from statistics import fmean
from typing import NamedTuple

from ray_rlhf.config.algorithms import OnlineSettings
from ray_rlhf.config.base import not_auto
from ray_rlhf.config.settings import Config
from ray_rlhf.config.to_specs import model_spec
from ray_rlhf.data.tokenized import TokenizedData
from ray_rlhf.models.compiling import why_not_compiled

_MARGIN = 2  # since responses may end early, and so may the run
_SAMPLED_ROWS = 64


class _Seconds(NamedTuple):
    to_compile: float
    saved_by_decoding: float  # for each block and decode step
    saved_by_learning: float  # for each token and each unit of a trained block's width


# A CPU's are measured. A GPU's follow from the kernels and bytes that compiling removes.
_CPU, _GPU = _Seconds(40, 1e-3, 2e-8), _Seconds(40, 1e-4, 2.4e-10)


def repaying(
    config: Config, data: TokenizedData, response: int, blocks: int, trained_width: int, cuda: bool
) -> dict[str, bool]:
    """The `compile` settings that `auto` turns on, by dotted name.

    `config` is resolved, and a sampled response is expected to have `response` tokens.
    """
    seconds, saved = _GPU if cuda else _CPU, {}
    if config.online and config.rollout.engine == "native":
        saved["rollout"] = seconds.saved_by_decoding * blocks * _batches(config) * response
    tokens = _learner_tokens(config, data, response)
    saved["learner"] = seconds.saved_by_learning * trained_width * tokens
    return {
        f"{section}.compile": True
        for section, each_step in saved.items()
        if getattr(config, section).compile == "auto"
        and not why_not_compiled(
            model_spec(config), "sampler" if section == "rollout" else "learner"
        )
        and each_step * not_auto(config.train.steps) >= _MARGIN * seconds.to_compile
    }


def _batches(config: Config) -> int:
    """Of one sampler, in one step."""
    samplers = not_auto(config.rollout.workers) or not_auto(config.learner.workers)
    return math.ceil(config.train.batch_size / samplers / not_auto(config.rollout.chunk_size))


def _learner_tokens(config: Config, data: TokenizedData, response: int) -> float:
    """Of one rank, in one step."""
    count, algorithm = len(data.train), config.algorithm
    rows = data.train.take(list(range(0, count, math.ceil(count / _SAMPLED_ROWS))))
    if isinstance(algorithm, OnlineSettings):
        responses = config.group_size * response
        each = (fmean(len(prompt.ids) for prompt in rows) + responses) * not_auto(algorithm.epochs)
    else:
        each = fmean(sum(len(sequence.ids) for sequence in row.sequences) for row in rows)
    return each * config.rows_per_step(count) / not_auto(config.learner.workers)
