"""A learner's tensors and counters, as they go into a checkpoint or come out of one."""

import json
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Self

import safetensors.torch
from torch import Tensor

from ray_rlhf.errors import RunError
from ray_rlhf.records import Snapshot


@dataclass
class State:
    step: int
    tensors: dict[str, Tensor] = field(default_factory=dict)
    counters: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, snapshot: Snapshot) -> Self:
        return cls(snapshot.step, safetensors.torch.load(snapshot.tensors), snapshot.counters)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.step, safetensors.torch.save(self.tensors), self.counters)

    def put(self, kind: str, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self.tensors[f"{kind}/{name}"] = tensor.detach().to("cpu", copy=True).contiguous()

    def get(self, kind: str) -> dict[str, Tensor]:
        prefix = f"{kind}/"
        return {k.removeprefix(prefix): v for k, v in self.tensors.items() if k.startswith(prefix)}

    def put_mixed(self, kind: str, values: Mapping[str, Any]) -> None:
        """Tensors, and other values that JSON can hold."""
        self.put(kind, {name: one for name, one in values.items() if isinstance(one, Tensor)})
        if plain := {name: one for name, one in values.items() if not isinstance(one, Tensor)}:
            try:
                self.counters[kind] = json.loads(json.dumps(plain))
            except TypeError as error:
                raise RunError(f"state_dict should hold tensors and JSON values: {error}") from None

    def get_mixed(self, kind: str) -> dict[str, Any]:
        return self.get(kind) | deepcopy(self.counters.get(kind, {}))
