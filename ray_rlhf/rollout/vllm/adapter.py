"""The policy as one PEFT adapter, for a server that holds the base."""

from collections import Counter
from pathlib import Path

import safetensors.torch

from ray_rlhf.config.limits import LengthSpec, Limits
from ray_rlhf.config.specs import AdapterSpec
from ray_rlhf.config.vllm import vllm_refusal
from ray_rlhf.core.records import Weights
from ray_rlhf.models.adapter_model import POLICY, AdapterModel
from ray_rlhf.models.loading.base import base_skeleton
from ray_rlhf.models.loading.classes import context_length, layer_configs, placeholder_ids
from ray_rlhf.models.lora.files import write_adapter

_MAX_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank may be


class ServedAdapter:
    """The run's adapters on a base without weights. Refuses a model that vLLM cannot serve."""

    def __init__(self, spec: AdapterSpec, lengths: LengthSpec, tensor_parallel: int) -> None:
        self.spec, self.base = spec, base_skeleton(spec.base)
        self._check_base(tensor_parallel)
        self.model = AdapterModel(self.base, spec, learning=False)
        self.parts = [self.model.adapters[name] for name in POLICY]
        ranks = Counter[str]()
        for part in self.parts:
            ranks.update({path: weights.rank for path, weights in part.items()})
        if (rank := max(ranks.values())) > _MAX_RANKS[-1]:
            raise vllm_refusal(
                f"takes a rank of at most {_MAX_RANKS[-1]}, and lora.rank with that of any "
                f"model.adapter is {rank}"
            )
        self.max_rank = next(most for most in _MAX_RANKS if most >= rank)
        self.limits = Limits.of(lengths, context_length(self.base.model.config))
        self.max_tokens = self.limits.longest_in(lengths)  # of a prompt with its response
        placeholders = placeholder_ids(self.base.model.config)
        self.banned = [token for token in placeholders if token < self.base.embedded_tokens]

    def write(self, weights: Weights, folder: Path) -> None:
        """`model.adapter` and this version of the policy's own, with their ranks concatenated."""
        assert self.spec.lora
        tensors = safetensors.torch.load(weights.payload)
        if "added.inputs" in tensors:  # only the base's weights show that they have to train
            raise vllm_refusal(
                f"cannot load new embeddings for the tokens that {self.spec.base.name} never "
                "learned, which this run trains"
            )
        self.model.add_stored_layers("policy", tensors)
        for name, parameter in self.model.trainable["policy"].items():
            parameter.data = tensors[name]
        write_adapter(folder, self.base.model, self.spec.lora, self.parts, {}, self.spec.base.name)

    def _check_base(self, shards: int) -> None:
        base, name, start = self.base, self.spec.base.name, self.base.start
        if base.model.config.is_encoder_decoder:
            raise vllm_refusal(f"needs a causal model, and {name} is seq2seq")
        if getattr(base.model.config, "quantization_config", None):
            raise vllm_refusal(f"needs a base that is not quantised, and {name} is")
        if base.added:
            tokens = " ".join(base.tokenizer.convert_ids_to_tokens(list(base.added)))
            raise vllm_refusal(f"cannot add tokens to the vocabulary, as this run does: {tokens}")
        if start.embeddings or start.embedding_lora:
            raise vllm_refusal(
                "cannot load a model.adapter that changes the embeddings, as added tokens do; "
                "merge it with ray-rlhf export, and give the result as model.name"
            )
        if any(weights.for_experts for weights in start.lora_weights.values()):
            raise vllm_refusal("cannot load a model.adapter that adapts a mixture's experts")
        for layer in layer_configs(base.model.config):
            if (heads := getattr(layer, "num_attention_heads", 0)) % shards:
                raise vllm_refusal(
                    f"cannot divide {heads} attention heads by rollout.vllm.tensor_parallel: "
                    f"{shards}"
                )
