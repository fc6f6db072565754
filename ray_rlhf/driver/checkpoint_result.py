"""The adapter or model that a run would have written, had it ended at one of its checkpoints."""

from pathlib import Path

import torch

from ray_rlhf.config.base import with_values
from ray_rlhf.config.to_specs import model_spec
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.records import Snapshot
from ray_rlhf.models.classifier import RewardModel
from ray_rlhf.models.loading.saving import save_result
from ray_rlhf.models.policy import Policy
from ray_rlhf.reporting.library_logs import LibraryLogs
from ray_rlhf.store.finished import Run, with_init_from
from ray_rlhf.training.state import State


def write_result(run: Run, snapshot: Snapshot, folder: Path) -> None:
    config = with_values(with_init_from(run.config, run.uri), {"learner.zero_stage": 0})
    with LibraryLogs().capturing():
        model = (RewardModel if config.classifies else Policy)(model_spec(config), learning=True)
        state = State.of(snapshot)
        state.fit_to(model)
        for group, parameters in model.trainable.items():
            for name, parameter in parameters.items():
                parameter.data.copy_(state.tensors[f"weights/{group}/{name}"])
        if heads := model.q_heads:
            if not (moments := state.counters.get("reward_moments")):
                raise InputError(
                    f"an earlier release wrote the checkpoint of step {state.step}, so it lacks "
                    "the scale of ILQL's rewards; resume the run first"
                )
            heads.reward_moments.copy_(torch.tensor(moments))
            heads.targets.load_state_dict(state.get("targets"))
        save_result(model, folder)
