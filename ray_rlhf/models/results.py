"""A run's result: writing it, and loading it again."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from ray_rlhf.config.algorithms import PPOSettings, SFTSettings
from ray_rlhf.config.runs import HEADS, Run, with_start_in
from ray_rlhf.config.settings import Config
from ray_rlhf.models import adapter_files
from ray_rlhf.models.anatomy import branch_blocks, target_layers, vocabulary_tensors, widths
from ray_rlhf.models.base import load_base
from ray_rlhf.models.loading import loading, save_model
from ray_rlhf.models.overlays import Factors
from ray_rlhf.models.policy import Policy
from ray_rlhf.models.roles import Overlaid


def save_result(trained: Overlaid, folder: Path, base_name: str | None = None) -> None:
    """A PEFT adapter or, without LoRA, a plain transformers model; its tokenizer and its heads.

    `base_name` is the base as users know it, where the learner loaded a copy.
    """
    config, base, heads = trained.config, trained.base, trained.heads()
    whole: dict[str, Tensor] = dict(heads) if config.classifies else {}
    if trained.added_rows:
        whole |= trained.added_rows.changed(trained.model)
    elif base.added or base.start.embeddings:
        whole |= vocabulary_tensors(trained.model)

    if config.lora:
        parts = [trained.adapters["start"], trained.adapters["policy"]]
        parts = parts if any(parts) else [_idle(trained)]
        name = base_name or config.model.name
        adapter_files.write_adapter(folder, trained.model, config.lora, parts, whole, name)
    else:
        plain = load_base(config.model, config.classifies, seed=config.seed).merged()
        plain.load_state_dict(trained.trainable.get("policy", {}) | whole, strict=False)
        save_model(plain, folder)
    if heads:
        adapter_files.write_tensors(folder / HEADS, heads)
    base.tokenizer.save_pretrained(folder)


def trained_config(run: Run, with_reference: bool = False) -> Config:
    """Settings whose model, at step 0, is the run's result. For its reference, see `_part`."""
    lora = with_start_in(run.config, run.place).lora
    if lora and not with_reference:
        lora = lora.model_copy(update={"init_from": None})
    algorithm = run.config.algorithm
    if isinstance(algorithm, PPOSettings):
        algorithm = algorithm.model_copy(update={"critic_init": None})
    if isinstance(algorithm, SFTSettings):
        algorithm = algorithm.model_copy(update={"continue_adapter": False})
    return run.config.model_copy(update={"model": run.model, "lora": lora, "algorithm": algorithm})


@torch.no_grad()
def restore_policy(run: Run, with_reference: bool) -> Policy:
    """The policy as it was after its last step. Its reference is the run's only if asked for."""
    if with_reference and not run.config.lora:
        policy, result = Policy(run.config, learning=False), load_base(run.model).model
        for name, parameter in policy.trainable["policy"].items():
            parameter.copy_(result.get_parameter(name))
        return policy

    policy = Policy(trained_config(run, with_reference), learning=False)
    if with_reference:
        for path, own in policy.adapters["policy"].items():
            _part(policy.adapters["start"][path], own)
    if policy.q_heads:
        with loading("the heads in", str(run.result)):
            policy.q_heads.load_state_dict(load_file(run.result / HEADS))
    return policy


def _part(joined: Factors, own: Factors) -> None:
    """The last ranks of a joined adapter are those that the run trained."""
    start = len(joined.down) - len(own.down)
    own.down.copy_(joined.down[start:])
    own.up.copy_(joined.up[:, start:] * (joined.scale / own.scale))
    joined.up[:, start:] = 0


def _idle(trained: Overlaid) -> dict[str, Factors]:
    """PEFT loads no adapter without factors, so a head alone goes with a pair of zeros."""
    path = target_layers(branch_blocks(trained.model, 1), "all")[0]
    inputs, outputs = widths(trained.model.get_submodule(path))
    return {path: Factors(torch.zeros(1, inputs), torch.zeros(outputs, 1), scale=1.0)}
