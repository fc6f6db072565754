"""A learner's tensors and counters, as they go into a checkpoint or come out of one."""

import json
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from ray_rlhf.config import migrations
from ray_rlhf.core.errors import InputError, RunError
from ray_rlhf.core.records import CHECKPOINT_TENSORS, CheckpointCounters, FilePiece, Snapshot
from ray_rlhf.core.tensor_files import safetensors_pieces
from ray_rlhf.models.adapter_model import AdapterModel
from ray_rlhf.models.modules import own_name


@dataclass
class State:
    step: int
    tensors: dict[str, Tensor] = field(default_factory=dict)
    counters: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, snapshot: Snapshot) -> Self:
        """The file is mapped, so a tensor is read only when it is used."""
        state = cls(snapshot.step, safetensors.torch.load_file(snapshot.tensors), snapshot.counters)
        if snapshot.without_reference:
            state.put(
                "reference", {name: tensor[:0] for name, tensor in state.get("reference").items()}
            )
        return state

    def fit_to(self, model: AdapterModel) -> None:
        """Give the tensors the model's names, and the model all the layers that they adapt."""
        self.tensors = migrations.tensors(self.tensors, partial(own_name, model.model))
        for group in model.trainable.keys() & model.adapters.keys():
            model.add_stored_layers(group, self.get(f"weights/{group}"))
        self._fit_token_rows(model)

    def _fit_token_rows(self, model: AdapterModel) -> None:
        """Other rows of data may need more tokens' embeddings, whose offsets then start at zero."""
        wanted = model.added_rows.ids.tolist() if model.added_rows else []
        stored = migrations.trained_tokens(self.counters, self.tensors, model.base.added)
        if not set(stored) <= set(wanted):
            names = model.base.tokenizer.convert_ids_to_tokens(stored)
            raise InputError(
                f"the checkpoint has trained the embeddings of {' '.join(names)}, so list them all "
                "in model.special_tokens"
            )
        places = {token: place for place, token in enumerate(wanted)}
        for name, parameter in model.trainable.get("tokens", {}).items():
            for key in (f"{kind}/tokens/{name}" for kind in ("weights", "exp_avg", "exp_avg_sq")):
                rows = torch.zeros(parameter.shape)
                if key in self.tensors:
                    rows[[places[token] for token in stored]] = self.tensors[key]
                self.tensors[key] = rows
        self.counters = self.counters | {"tokens": wanted}

    def events(self) -> Iterator[FilePiece | CheckpointCounters]:
        for piece in safetensors_pieces(dict(sorted(self.tensors.items()))):
            yield FilePiece(CHECKPOINT_TENSORS, piece)
        yield CheckpointCounters(self.step, self.counters)

    def put(self, kind: str, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self.tensors[f"{kind}/{name}"] = tensor.detach().to("cpu", copy=True).contiguous()

    def get(self, kind: str) -> dict[str, Tensor]:
        prefix = f"{kind}/"
        own = (key for key in self.tensors if key.startswith(prefix))
        return {key.removeprefix(prefix): self.tensors[key].clone() for key in own}

    def put_mixed(self, kind: str, values: Mapping[str, Any]) -> None:
        """Tensors, and other values that JSON can hold."""
        self.put(kind, {name: value for name, value in values.items() if isinstance(value, Tensor)})
        if plain := {
            name: value for name, value in values.items() if not isinstance(value, Tensor)
        }:
            try:
                self.counters[kind] = json.loads(json.dumps(plain))
            except TypeError as error:
                raise RunError(f"state_dict should hold tensors and JSON values: {error}") from None

    def get_mixed(self, kind: str) -> dict[str, Any]:
        return self.get(kind) | deepcopy(self.counters.get(kind, {}))
