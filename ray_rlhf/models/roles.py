"""Laying a run's policy, reference and critic over one base model."""

import torch
import transformers as hf
from torch import nn

from ray_rlhf.config.algorithms import PPOSettings
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import InputError
from ray_rlhf.models import adapter_files, overlays
from ray_rlhf.models.anatomy import branch_blocks, count_parameters, target_layers

# The overlays that make up each role. `start` is the frozen adapter that a run began from.
REFERENCE = ("start",)
POLICY = ("start", "policy")
CRITIC = ("start", "critic_start", "critic")

Named = dict[str, nn.Parameter]


class Overlaid(nn.Module):
    """A base model with a run's overlays on it. The base may be a skeleton without weights."""

    def __init__(self, model: hf.PreTrainedModel, config: Config, with_critic: bool) -> None:
        super().__init__()
        self.model, self.config = model, config
        self.base_size = count_parameters(model)
        self.switch = overlays.Switch(POLICY)
        ppo = (
            config.algorithm if with_critic and isinstance(config.algorithm, PPOSettings) else None
        )
        self.separate_critic = ppo is not None and ppo.critic == "separate"
        names = ["policy", "critic"] if self.separate_critic else ["policy"]
        branch = branch_blocks(model, config.model.num_layers_unfrozen)

        self.adapters: dict[str, dict[str, overlays.Factors]] = {"start": {}}
        if config.model.adapter:
            self.adapters["start"] = adapter_files.read_adapter(config.model.adapter, model).factors
        self.value_head = self._value_head(ppo, branch) if ppo else None
        self.trainable = (
            self._add_lora(names, branch) if config.lora else self._add_copies(names, branch)
        )
        if self.value_head:
            head = {f"value.{key}": tensor for key, tensor in self.value_head.named_parameters()}
            self.trainable["critic"] = self.trainable.get("critic", {}) | head

    def _add_lora(self, names: list[str], branch: dict[str, nn.Module]) -> dict[str, Named]:
        lora = self.config.lora
        assert lora
        generator = torch.Generator().manual_seed(self.config.seed)
        trainable: dict[str, Named] = {name: {} for name in names}
        for name in names:
            self.adapters[name] = {}
            for path in target_layers(branch, lora.targets):
                factors = overlays.fresh_factors(self.model.get_submodule(path), lora, generator)
                self.adapters[name][path] = factors
                trainable[name] |= dict(factors.named_parameters(prefix=path))
        for name, adapter in self.adapters.items():
            overlays.add_factors(self.model, self.switch, name, adapter)
        return trainable

    def _add_copies(self, names: list[str], branch: dict[str, nn.Module]) -> dict[str, Named]:
        if self.model.device.type != "meta":
            overlays.merge_factors(self.model, self.adapters["start"])
        paths = [path for name, block in branch.items() for path, _ in block.named_parameters(name)]
        return overlays.add_copies(self.model, self.switch, names, paths)

    def _value_head(self, ppo: PPOSettings, branch: dict[str, nn.Module]) -> nn.Linear:
        head = nn.Linear(self.model.get_output_embeddings().in_features, 1)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        if not ppo.critic_init:
            return head
        stored = adapter_files.read_adapter(ppo.critic_init, self.model)
        if "weight" not in stored.head or stored.head["weight"].shape != head.weight.shape:
            raise InputError(f"algorithm.critic_init: {ppo.critic_init} has no scalar head")
        inside = tuple(f"{name}." for name in branch)
        if outside := [path for path in stored.factors if not path.startswith(inside)]:
            raise InputError(
                f"algorithm.critic_init: {ppo.critic_init} adapts {outside[0]}, which is in the "
                "trunk that the critic shares; raise model.num_layers_unfrozen"
            )
        head.load_state_dict(stored.head, strict=False)
        self.adapters["critic_start"] = stored.factors
        return head
