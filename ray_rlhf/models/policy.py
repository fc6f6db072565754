"""The policy: a language model with a run's adapters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ray_rlhf.config.limits import Limits
from ray_rlhf.config.specs import ModelSpec
from ray_rlhf.core import hardware, notices
from ray_rlhf.core.records import Outputs, Tokens
from ray_rlhf.models import rope
from ray_rlhf.models.adapter_model import CRITIC, POLICY, REFERENCE, TEACHER, AdapterModel
from ray_rlhf.models.backbone import Backbone
from ray_rlhf.models.compiling import BlockCompiler, compilable_blocks, why_not_compiled
from ray_rlhf.models.frozen_cache import FrozenCache, without_stale_trunk
from ray_rlhf.models.inputs import build_inputs
from ray_rlhf.models.loading.base import base_key, run_base
from ray_rlhf.models.loading.cache import load_cached
from ray_rlhf.models.loading.classes import context_length, placeholder_ids
from ray_rlhf.models.logprobs import (
    CHUNK_ROWS,
    TokenStatistics,
    token_logprobs_of_trained_head,
    token_statistics,
)
from ray_rlhf.models.matmul import prepack
from ray_rlhf.models.recurrent.mixers import mixing
from ray_rlhf.models.top_tokens import TopTokens
from ray_rlhf.models.vision.features import FeatureCache, prefix_key
from ray_rlhf.models.vision.layout import ImageLayout, showing
from ray_rlhf.text.prefixes import Ids


class Policy(AdapterModel):
    """Token sequences go in, and the log-probs and values of their scored tokens come out.

    The same object is the reference, the critic and a teacher, by switching adapters.
    """

    spec: ModelSpec

    def __init__(self, spec: ModelSpec, *, learning: bool, cache_slot: str = "base") -> None:
        """With `learning` the adapter is float32. A sampler's has the base's dtype."""
        super().__init__(run_base(spec, learning, cache_slot), spec, learning)
        self.to(hardware.device())
        for parameter in self.trained():
            parameter.requires_grad_(learning)
        if not learning:
            for parameter in self.trainable["policy"].values():
                parameter.data = parameter.data.to(self.model.dtype)
        self.backbone = Backbone(self.base, spec.base.num_layers_unfrozen)
        if learning and not self.base.shards and self.model.dtype == torch.float32:
            prepack(self.model.get_output_embeddings(), CHUNK_ROWS["cpu"])
        sampling = spec.sampling
        self.temperature = sampling.temperature
        placeholders = placeholder_ids(self.model.config)
        self.banned = tuple(token for token in placeholders if token < self.base.embedded_tokens)
        top = TopTokens(sampling.top_k, sampling.top_p, self.banned)
        self.top = top if sampling.restricts_tokens or self.banned else None
        # The most tokens in a prompt and its response together, if there is such a limit.
        self.context = None if self.backbone.seq2seq else context_length(self.model.config)

    @cached_property
    def limits(self) -> Limits:
        """Of the samples that it writes."""
        return Limits.of(
            self.spec.lengths, context_length(self.model.config), self.backbone.seq2seq
        )

    @cached_property
    def features(self) -> FeatureCache:
        """Of images. A sweep's trials share them."""
        base, decoder = self.spec.base, self.backbone.decoder_name
        embeddings = self.model.get_input_embeddings().weight.data
        return load_cached(
            "features", base_key(base), lambda: FeatureCache(base, decoder, embeddings)
        )

    @cached_property
    def frozen_cache(self) -> FrozenCache | None:
        """A sweep's trials share it, if their references are the same.

        Under ZeRO-3 there is none, since every rank must run the same passes.
        """
        spec = self.spec
        if not spec.cache_bytes or spec.shards_blocks or self.added_rows or self.backbone.seq2seq:
            return None
        own_start = "initial" in self.adapters or spec.parts.continues_adapter
        start = own_start and (spec.base.num_layers_unfrozen, spec.lora, spec.parts)
        key = base_key(spec.base), start, spec.cache_bytes
        return load_cached("frozen", key, lambda: FrozenCache(spec.cache_bytes))

    def forward(
        self,
        sequences: Sequence[Tokens],
        *,
        reference: bool = False,
        teacher: bool = False,
        entropy: bool = False,
        as_sampled: bool = False,
    ) -> Outputs:
        """`as_sampled` renormalises the log-probs over the tokens that the sampler could draw."""
        if teacher and not self.teacher_shares_trunk:
            sequences = [replace(sequence, trunk=None) for sequence in sequences]
        role = TEACHER if teacher else REFERENCE if reference else POLICY
        hidden, head = self._hidden(sequences, role), self.backbone.logits
        tokens = torch.tensor([token for sequence in sequences for token in sequence.scored]).to(
            hidden.device
        )
        if self.added_rows:
            found = TokenStatistics(
                token_logprobs_of_trained_head(head, hidden, tokens), None, None
            )
        else:
            top = self.top if as_sampled else None
            counts = [count for sequence in sequences for count in sequence.kept] if top else []
            kept = tokens.new_tensor(counts) if counts else None
            found = token_statistics(head, hidden, tokens, self.temperature, entropy, top, kept)
        if reference or self.value_head is None:
            q = self.q_heads(hidden, tokens) if self.q_heads else None
            values = torch.zeros_like(found.logprobs)
        else:
            hidden = self._hidden(sequences, CRITIC) if self.separate_critic else hidden
            q, values = None, self.value_head(hidden.float())[:, 0]
        return Outputs(found.logprobs, values, q, found.entropy, found.log_mass)

    @contextmanager
    def after_reference(self, sequences: Sequence[Tokens]) -> Iterator[Tensor]:
        """The reference's log-probs. Within the block, the same sequences skip the trunk."""
        cache = self.frozen_cache if self.spec.cached_depths else None  # only for a sweep's trials
        known = [cache and cache.get(REFERENCE, [sequence]) for sequence in sequences]
        if all(known):
            yield torch.cat([own[0] for own in known if own]).to(self.model.device)
            return
        records = self.backbone.replays and not all(sequence.trunk for sequence in sequences)
        with self.backbone.recording(records) as trunk, torch.no_grad():
            logprobs = self.forward(sequences, reference=True).logprobs
        if cache:
            parts = logprobs.split([len(sequence.scored) for sequence in sequences])
            for sequence, own in zip(sequences, parts, strict=True):
                cache.put(REFERENCE, [sequence], [own])
        with self.backbone.replaying(trunk[0]) if trunk else nullcontext():
            yield logprobs

    @torch.no_grad()
    def trunk_outputs(
        self, sequences: Sequence[Tokens], depths: Sequence[int]
    ) -> dict[int, Sequence[Tensor]]:
        """For each number of unfrozen blocks that leaves a trunk, its output for each sequence."""
        with self._pass(sequences, REFERENCE, every_token=True) as (inputs, indices):
            outputs = self.backbone.trunk_outputs(depths, **inputs)
        lengths = [sequence.spans[-1][1] - 1 for sequence in sequences]
        return {
            depth: output.flatten(0, 1).index_select(0, indices).cpu().split(lengths)
            for depth, output in outputs.items()
        }

    def shared_prefix(self, sequence: Tokens) -> Ids:
        """What it may have in common with others in a packed batch."""
        if not self.backbone.shares_prefixes:
            return ()
        return prefix_key(sequence.prompt, sequence.images, self.backbone.placeholder)

    def guided(self, logits: Tensor, hidden: Tensor) -> Tensor:
        """The logits to sample from. Q heads add their advantages, and no placeholder is drawn."""
        if self.q_heads and (weight := self.spec.parts.q_guidance):
            logits = logits + weight * self.q_heads.advantages(hidden)
        for token in self.banned:
            logits[:, token].fill_(torch.finfo(logits.dtype).min)
        return logits

    def block_compiler(self, role: str) -> BlockCompiler | None:
        """None if its blocks cannot be compiled, and the user is then told why."""
        if cause := why_not_compiled(self.spec, role):
            notices.post(f"The {role} is not compiled, as {cause}")
        elif not self.backbone.layers:
            notices.post(f"The {role} is not compiled, as the model cannot run on packed rows")
        elif not compilable_blocks(self.backbone):
            notices.post(f"The {role} is not compiled, as each of its blocks has a recurrent layer")
        else:
            return BlockCompiler(self.backbone, self.switch, role)
        return None

    @cached_property
    def _compiler(self) -> BlockCompiler | None:
        return self.block_compiler("learner") if self.spec.compile else None

    def export_weights(self) -> bytes:
        adapter = self.trainable["policy"]
        return safetensors.torch.save(
            {
                name: tensor.detach().to(
                    "cpu", self.model.dtype if name in adapter else tensor.dtype, copy=True
                )
                for name, tensor in self._sampler_weights().items()
            }
        )

    def import_weights(self, payload: bytes) -> None:
        self.set_weights(safetensors.torch.load(payload))

    def copy_weights(self) -> dict[str, Tensor]:
        """Unlike exported ones, these are not rounded to the base's dtype."""
        return {name: tensor.detach().clone() for name, tensor in self._sampler_weights().items()}

    def set_weights(self, tensors: dict[str, Tensor]) -> None:
        self.add_stored_layers("policy", tensors)
        for name, tensor in self._sampler_weights().items():
            tensor.data.copy_(tensors[name])

    def _sampler_weights(self) -> dict[str, Tensor]:
        guides = self.q_heads.state_dict() if self.q_heads else {}
        return {**self.trainable["policy"], **self.trainable.get("tokens", {}), **guides}

    def _layout(self, sequence: Tokens) -> ImageLayout | None:
        if not sequence.images:
            return None
        known = sequence.trunk.images if sequence.trunk else ()
        return self.features.layout(sequence.ids, sequence.images, sequence.spans[0][0], known)

    def _hidden(self, sequences: Sequence[Tokens], role: tuple[str, ...]) -> Tensor:
        """[tokens, width]: the states that predict each scored token."""
        with (
            self._pass(sequences, role) as (inputs, indices),
            self._compiler.compiled() if self._compiler else nullcontext(),
            self.saving_activation_memory(self.spec.activations),
        ):
            hidden, _ = self.backbone.run(**inputs, use_cache=False)
        return hidden.flatten(0, 1).index_select(0, indices)

    @contextmanager
    def _pass(
        self, sequences: Sequence[Tokens], role: tuple[str, ...], every_token: bool = False
    ) -> Iterator[tuple[dict[str, Any], Tensor]]:
        """Gives the model's inputs, and the indices of the wanted positions among all of them."""
        self.switch.active, sequences = role, list(map(without_stale_trunk, sequences))
        padded, layouts = bool(self.switch.dropout), list(map(self._layout, sequences))
        inputs, indices, lengths, trunk, recurrence, images = build_inputs(
            self.backbone, sequences, layouts, padded, every_token
        )
        with (
            nullcontext() if trunk is None else self.backbone.replaying(trunk),
            rope.sequence_lengths(self.model, lengths),
            mixing(self.backbone.mixers, recurrence),
            showing(images, self.backbone.decoder),
        ):
            yield inputs, indices
        self.switch.active = POLICY
