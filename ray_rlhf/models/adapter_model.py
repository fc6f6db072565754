"""One base model with a run's adapters and heads, which make it policy, reference or critic."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy

import torch
from torch import Tensor, nn

from ray_rlhf.config.model import LoraSettings
from ray_rlhf.config.parts import AdapterSource
from ray_rlhf.config.specs import AdapterSpec
from ray_rlhf.core import notices
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.internals.peft import unloadable
from ray_rlhf.models.activations.compression import Compressor
from ray_rlhf.models.activations.recompute import recomputing
from ray_rlhf.models.experts import expert_weights
from ray_rlhf.models.loading.base import Base
from ray_rlhf.models.loading.vocabulary import AddedRows, untrained_tokens
from ray_rlhf.models.lora import files as lora_files
from ray_rlhf.models.lora import layers as lora_layers
from ray_rlhf.models.lora.merging import merge_lora
from ray_rlhf.models.modules import (
    Branch,
    branch_blocks,
    count_parameters,
    head_modules,
    target_layers,
)
from ray_rlhf.models.q_heads import QHeads
from ray_rlhf.models.tracing import trace
from ray_rlhf.text.tokenizer import special_ids

# The adapters that make up each role. `start` is the frozen `model.adapter`, and `initial` is the
# policy's own adapter at step 0, if that was not zero.
REFERENCE = ("start", "initial")
POLICY = ("start", "policy")
CRITIC = ("start", "initial", "critic_start", "critic")
TEACHER = ("teacher",)

Named = dict[str, nn.Parameter]


class AdapterModel(nn.Module):
    """A base model with the adapters and heads that the spec's `parts` declare.

    `trainable` has the parameters to train, by optimiser group. The base may be a skeleton without
    weights. Only a model that is `learning` gets a critic or a teacher.
    """

    def __init__(self, base: Base, spec: AdapterSpec, learning: bool) -> None:
        super().__init__()
        self.base, self.model, self.spec = base, base.model, spec
        self.base_size = count_parameters(self.model)
        self.switch = lora_layers.AdapterSwitch(POLICY)
        parts = spec.parts
        critic = parts.critic if learning else None
        self.separate_critic = critic is not None and critic.separate
        names = ["policy", "critic"] if self.separate_critic else ["policy"]
        branch = branch_blocks(self.model, spec.base.num_layers_unfrozen)
        self.branch = tuple(branch.values())
        self.compressor: Compressor | None = None  # the learner's engine sets it

        self.adapters: dict[str, dict[str, lora_layers.LoraWeights]] = {
            "start": dict(base.start.lora_weights)
        }
        self.teacher_shares_trunk = False
        if learning and parts.teacher:
            teacher = self.adapters["teacher"] = self._read(parts.teacher).lora_weights
            adapted = (*teacher, *self.adapters["start"])
            self.teacher_shares_trunk = all(_within(branch, path) for path in adapted)
        self.value_head = self._value_head(critic.init, branch) if critic else None
        self.trainable = (
            self._add_lora(names, branch) if spec.lora else self._add_copies(names, branch)
        )
        self.q_heads = self.added_rows = None
        if self.value_head:
            head = dict(self.value_head.named_parameters("value"))
            self.trainable["critic"] = self.trainable.get("critic", {}) | head
        if parts.score_head:
            modules = head_modules(self.model).items()
            self.trainable["head"] = {k: v for n, m in modules for k, v in m.named_parameters(n)}
        if parts.q_heads:
            self.q_heads = QHeads(self.model.get_output_embeddings().weight, spec.seed)
            self.trainable["head"] = self.q_heads.learned()
        if parts.token_embeddings and (tokens := self._tokens_to_train(learning)):
            self.added_rows = AddedRows(self.model, tokens)
            self.trainable["tokens"] = dict(self.added_rows.named_parameters("added"))

    def trained(self) -> list[nn.Parameter]:
        return [tensor for named in self.trainable.values() for tensor in named.values()]

    def heads(self) -> dict[str, Tensor]:
        if self.q_heads:
            return self.q_heads.state_dict()
        return dict(self.trainable.get("critic") or self.trainable.get("head") or {})

    def add_stored_layers(self, name: str, stored: dict[str, Tensor]) -> None:
        """Also adapt the layers that a run's earlier release trained, and this one would not."""
        extra = [key for key in stored if key.endswith(".up") and key not in self.trainable[name]]
        for path in [key.removesuffix(".up") for key in extra if stored[key].any()]:
            assert self.spec.lora
            like = next(iter(self.trainable[name].values()))
            lora_A, lora_B = (
                stored[f"{path}.{part}"].to(like, copy=True) for part in ("down", "up")
            )
            weights = lora_layers.LoraWeights(lora_A, lora_B, self.spec.lora.scale)
            self.adapters[name][path] = weights.requires_grad_(like.requires_grad)
            self.trainable[name] |= weights.by_checkpoint_name(path)
            lora_layers.add_lora(self.model, self.switch, name, {path: weights})

    def saving_activation_memory(self, activations: str) -> AbstractContextManager[None]:
        """A context for a forward pass, which applies `learner.activations`."""
        if torch.is_grad_enabled() and activations == "recompute":
            return recomputing(self.branch, self.switch)
        compressing = torch.is_grad_enabled() and self.compressor
        return compressing.compressing() if compressing else nullcontext()

    @contextmanager
    def lora_dropout(self, rows: list[tuple[int, int]]) -> Iterator[None]:
        """In the block, the policy's adapter has dropout. `rows` has each row's seed and length."""
        if self.spec.lora and self.spec.lora.dropout:
            generators = [(torch.Generator(self.model.device).manual_seed(s), n) for s, n in rows]
            self.switch.dropout = lora_layers.Dropout("policy", self.spec.lora.dropout, generators)
        try:
            yield
        finally:
            self.switch.dropout = None

    def _tokens_to_train(self, announce: bool) -> list[int]:
        """The added tokens, and then those of `model.special_tokens` that were never trained."""
        tokenizer, added = self.base.tokenizer, self.base.added
        special = special_ids(tokenizer, self.spec.base)
        untrained = untrained_tokens(self.model, [token for token in special if token not in added])
        if untrained and announce:
            names = " ".join(tokenizer.convert_ids_to_tokens(untrained))
            notices.post(f"The base never learned these tokens, so their embeddings train: {names}")
        return [*added, *untrained]

    def _add_lora(self, names: list[str], branch: Branch) -> dict[str, Named]:
        lora = self.spec.lora
        assert lora
        generator = torch.Generator().manual_seed(self.spec.seed)
        experts = [path for path in expert_weights(self.model) if _within(branch, path)]
        if lora.expert_rank and not experts:
            raise InputError(
                f"lora.expert_rank: the unfrozen blocks of {self.spec.base.name} have no fused "
                "experts that can be adapted"
            )
        experts = experts if lora.expert_rank else []
        for name in names:
            if self.spec.parts.continues_adapter:
                self.adapters[name] = self._continue_start_adapter(branch)
                continue
            self.adapters[name] = {
                path: lora_layers.init_lora(self.model, path, lora, generator, path in experts)
                for path in (*(target_layers(branch, lora.targets) if branch else ()), *experts)
            }
        if lora.corrects:
            self._check_rank(lora)
        if lora.init_from:
            self._init_from(lora.init_from, lora.init_from_revision)
        for name, adapter in self.adapters.items():
            lora_layers.add_lora(self.model, self.switch, name, adapter)
        return {
            name: {
                k: v
                for p, f in self.adapters[name].items()
                for k, v in f.by_checkpoint_name(p).items()
            }
            for name in names
        }

    def _check_rank(self, lora: LoraSettings) -> None:
        for path, lora_weights in self.adapters["policy"].items():
            width = min(len(lora_weights.lora_B), lora_weights.lora_A.shape[1])
            if lora.rank > width and not lora_weights.for_experts:
                raise InputError(
                    f"lora.rank is {lora.rank}, but lora.init: {lora.init} can fit at most "
                    f"{width} to {path}"
                )

    def _init_from(self, source: str, revision: str | None) -> None:
        initial, own = (
            lora_files.read_adapter(source, self.model, revision).lora_weights,
            self.adapters["policy"],
        )
        idle = trace(self.model).idle
        initial = {path: weights for path, weights in initial.items() if path not in idle}
        for path in sorted(
            unloadable(self.model, [layer_path for layer_path in initial if layer_path not in own])
        ):
            own[path] = deepcopy(initial[path])
        for path, lora_weights in initial.items():
            if path not in own or own[path].rank != lora_weights.rank:
                raise InputError(
                    f"lora.init_from: {source} has rank {lora_weights.rank} on {path}, "
                    "which lora.rank, lora.targets or model.num_layers_unfrozen rule out"
                )
            own[path].lora_A.data.copy_(lora_weights.lora_A)
            own[path].lora_B.data.copy_(
                lora_weights.lora_B * (lora_weights.scale / own[path].scale)
            )
        self.adapters["initial"] = deepcopy({path: own[path] for path in initial})

    def _continue_start_adapter(
        self, branch: dict[str, nn.Module]
    ) -> dict[str, lora_layers.LoraWeights]:
        """Take the starting adapter's weights in the unfrozen blocks, to train them further."""
        start = self.adapters["start"]
        if paths := [path for path in start if _within(branch, path)]:
            return {path: start.pop(path) for path in paths}
        raise InputError(
            f"model.adapter: {self.spec.base.adapter} adapts none of the unfrozen blocks, so "
            "none of it could train further; raise model.num_layers_unfrozen"
        )

    def _add_copies(self, names: list[str], branch: dict[str, nn.Module]) -> dict[str, Named]:
        if self.model.device.type != "meta":
            merge_lora(self.model, self.adapters["start"])
        paths = [path for name, block in branch.items() for path, _ in block.named_parameters(name)]
        return lora_layers.add_trainable_copies(self.model, self.switch, names, paths)

    def _read(self, source: AdapterSource) -> lora_files.StoredAdapter:
        return lora_files.read_adapter(source.name, self.model, source.revision)

    def _value_head(self, init: AdapterSource | None, branch: dict[str, nn.Module]) -> nn.Linear:
        head = nn.Linear(self.model.get_output_embeddings().in_features, 1)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        if not init:
            return head
        stored = self._read(init)
        scalar = {
            name.partition(".")[2]: tensor
            for name, tensor in stored.head.items()
            if name.startswith(("score.", "value."))
        }
        if "weight" not in scalar or scalar["weight"].shape != head.weight.shape:
            raise InputError(f"{init.setting}: {init.name} has no scalar head")
        if outside := [path for path in stored.lora_weights if not _within(branch, path)]:
            raise InputError(
                f"{init.setting}: {init.name} adapts {outside[0]}, which is in the "
                "trunk that the critic shares; raise model.num_layers_unfrozen"
            )
        head.load_state_dict(scalar, strict=False)
        self.adapters["critic_start"] = stored.lora_weights
        return head


def _within(branch: dict[str, nn.Module], path: str) -> bool:
    return path.startswith(tuple(f"{name}." for name in branch))
