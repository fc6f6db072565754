"""Log-probabilities and values of sampled responses, and the weights that travel or are saved."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ray_rlhf import hardware
from ray_rlhf.config.settings import Config
from ray_rlhf.models import adapter_files, overlays
from ray_rlhf.models.backbone import Backbone
from ray_rlhf.models.batching import length_mask, pad
from ray_rlhf.models.loading import load_base
from ray_rlhf.models.logprobs import token_logprobs
from ray_rlhf.models.roles import CRITIC, POLICY, REFERENCE, Overlaid
from ray_rlhf.records import Sample


class Outputs(NamedTuple):
    """One entry for each response token of some samples, in order."""

    logprobs: Tensor  # [tokens]
    values: Tensor  # [tokens]; zeros without a critic


class Policy(Overlaid):
    def __init__(self, config: Config, *, learning: bool) -> None:
        """A learner's trainable weights are float32; a sampler's have the base's dtype."""
        super().__init__(load_base(config.model), config, with_critic=learning)
        self.to(hardware.device())
        for parameters in self.trainable.values():
            for parameter in parameters.values():
                parameter.requires_grad_(learning)
                if not learning:
                    parameter.data = parameter.data.to(self.model.dtype)
        self.backbone = Backbone(self.model, config.model.num_layers_unfrozen)

    def forward(self, samples: Sequence[Sample], *, reference: bool = False) -> Outputs:
        hidden = self._hidden(samples, REFERENCE if reference else POLICY)
        tokens = torch.tensor([token for sample in samples for token in sample.response.ids])
        logprobs = token_logprobs(
            self.backbone.logits, hidden, tokens.to(hidden.device), self.config.rollout.temperature
        )
        if reference or self.value_head is None:
            return Outputs(logprobs, torch.zeros_like(logprobs))
        if self.separate_critic:
            hidden = self._hidden(samples, CRITIC)
        return Outputs(logprobs, self.value_head(hidden.float())[:, 0])

    def export_weights(self) -> bytes:
        tensors = self.trainable["policy"].items()
        return safetensors.torch.save(
            {
                name: tensor.detach().to("cpu", self.model.dtype, copy=True)
                for name, tensor in tensors
            }
        )

    def import_weights(self, payload: bytes) -> None:
        tensors = safetensors.torch.load(payload)
        for name, parameter in self.trainable["policy"].items():
            parameter.data.copy_(tensors[name])

    def save(self, folder: Path) -> None:
        """A PEFT adapter or, without LoRA, a plain transformers model; and the value head."""
        trained, start = self.trainable["policy"], self.adapters["start"]
        if self.config.lora:
            adapter_files.write_adapter(
                folder, self.model, self.config.lora, self.adapters["policy"], start
            )
        else:
            plain = load_base(self.config.model)
            overlays.merge_factors(plain, {path: part.cpu() for path, part in start.items()})
            plain.load_state_dict(trained, strict=False)
            plain.save_pretrained(folder)
        if "critic" in self.trainable:
            adapter_files.write_tensors(folder / adapter_files.HEADS, self.trainable["critic"])

    def _hidden(self, samples: Sequence[Sample], role: tuple[str, ...]) -> Tensor:
        """[tokens, width]: the states that predict each response token.

        Rows are padded on the right, where causal attention never looks, so the decoder needs
        neither a mask nor position ids.
        """
        backbone, device = self.backbone, self.model.device
        trunks = [sample.response.trunk for sample in samples if sample.response.trunk]
        cached = len(trunks) == len(samples)
        heads = [[backbone.start_token] if backbone.seq2seq else s.prompt.ids for s in samples]
        ids, real = pad(
            [head + s.response.ids[:-1] for head, s in zip(heads, samples, strict=True)]
        )
        before = torch.tensor([len(head) - 1 for head in heads])
        scored = real & (torch.arange(ids.shape[1]) >= before[:, None])

        self.switch.on = role
        inputs: dict[str, Any] = {"input_ids": ids.to(device)}
        if backbone.seq2seq:
            prompts = [sample.prompt.ids for sample in samples]
            mask = length_mask([len(prompt) for prompt in prompts]).long().to(device)
            if cached:
                encoded = self._stack([trunk.encoded for trunk in trunks])
            else:
                encoded = backbone.encode(pad(prompts)[0].to(device), mask)
            inputs = dict(
                decoder_input_ids=ids.to(device), encoder_outputs=(encoded,), attention_mask=mask
            )
        replay = cached and backbone.replays and trunks[0].hidden is not None
        with (
            backbone.replaying(self._stack([t.hidden for t in trunks])) if replay else nullcontext()
        ):
            hidden, _ = backbone.run(**inputs, use_cache=False)
        self.switch.on = POLICY
        return hidden.flatten(0, 1)[scored.flatten().nonzero()[:, 0].to(device)]

    def _stack(self, rows: list[Any]) -> Tensor:
        return pad_sequence(rows, batch_first=True).to(self.model.device)
