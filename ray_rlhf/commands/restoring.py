"""Loading a finished run's policy, for `eval` and `generate`."""

import torch
from safetensors.torch import load_file

from ray_rlhf.config.algorithms import PPOSettings, SFTSettings
from ray_rlhf.config.settings import Config
from ray_rlhf.config.to_specs import model_spec
from ray_rlhf.models.loading.base import open_base
from ray_rlhf.models.loading.lazy import read
from ray_rlhf.models.lora.layers import LoraWeights
from ray_rlhf.models.policy import Policy
from ray_rlhf.store.finished import HEADS, Run, with_init_from
from ray_rlhf.store.pretrained import loading


def trained_config(run: Run, with_reference: bool = False) -> Config:
    """A config whose model at step 0 is the run's result."""
    lora = with_init_from(run.config, run.uri).lora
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
    """The policy after its last step. Only `with_reference` does it have the run's reference."""
    if with_reference and not run.config.lora:
        policy, result = Policy(model_spec(run.config), learning=False), open_base(run.model).model
        for name, parameter in policy.trainable["policy"].items():
            parameter.copy_(read(result.get_parameter(name)))
        return policy

    policy = Policy(model_spec(trained_config(run, with_reference)), learning=False)
    if with_reference:
        for path, own in policy.adapters["policy"].items():
            _split_off_trained(policy.adapters["start"][path], own)
    if policy.q_heads:
        with loading("the heads in", str(run.result)):
            policy.q_heads.load_state_dict(load_file(run.result / HEADS))
    return policy


def _split_off_trained(stored: LoraWeights, own: LoraWeights) -> None:
    """Move the ranks that the run trained, which are the last ones, from `stored` into `own`."""
    start = stored.rank - own.rank
    own.lora_A.copy_(stored.lora_A[..., start:, :])
    own.lora_B.copy_(stored.lora_B[..., start:] * (stored.scale / own.scale))
    stored.lora_B[..., start:] = 0
