"""The embedding rows of tokens that were added to the tokenizer."""

import torch
import transformers as hf
from torch import Tensor, nn

from ray_rlhf.errors import InputError
from ray_rlhf.models.lazy import read, replace_tensors
from ray_rlhf.models.lora.files import StoredAdapter
from ray_rlhf.models.modules import vocabulary_tensors


@torch.no_grad()
def fit_vocabulary(model: hf.PreTrainedModel, start: StoredAdapter, added: range) -> None:
    """Load a starting adapter's embeddings, and initialise each added token at their mean."""
    if not (added or start.embeddings or start.unties or start.embedding_lora):
        return
    changing = set(vocabulary_tensors(model).values())
    replace_tensors(model, lambda tensor: read(tensor) if tensor in changing else tensor)
    known, stored = len(model.get_input_embeddings().weight), start.embeddings
    known = max([known, *(len(tensor) for tensor in stored.values())])
    size = max(known, added.stop if added else 0)
    if size > len(model.get_input_embeddings().weight):
        _resize(model, size)
    if start.unties:
        _untie(model)
    if model.device.type == "meta":
        return
    own = vocabulary_tensors(model, aliases=True)
    for name in (name for name in own if name in stored):  # of two tied ones, the last wins
        own[name][: len(stored[name])] = stored[name]
    for name, lora in start.embedding_lora.items():
        rows = own[name][: len(lora.lora_B)]
        rows.copy_(rows.float() + lora.scale * lora.lora_B @ lora.lora_A)
    for tensor in set(own.values()) if added else ():
        first = min(added.start, known)
        tensor[first : added.stop] = tensor[:first].mean(0, dtype=torch.float32)


def _untie(model: hf.PreTrainedModel) -> None:
    head = model.get_output_embeddings()
    if head is not None and head.weight is model.get_input_embeddings().weight:
        if model.config.is_encoder_decoder:
            raise InputError(
                "model.adapter unties a seq2seq model's embeddings; merge it into its base with "
                "PEFT and give the result as model.name"
            )
        head.weight = nn.Parameter(head.weight.clone(), requires_grad=False)
        model.config.tie_word_embeddings = False
        model.all_tied_weights_keys = {}


def _resize(model: hf.PreTrainedModel, size: int) -> None:
    """Flan-T5's config says "tied" though its head is its own, which resizing would then lose."""
    head, said = model.get_output_embeddings(), getattr(model.config, "tie_word_embeddings", False)
    if head is not None:
        model.config.tie_word_embeddings = head.weight is model.get_input_embeddings().weight
    model.resize_token_embeddings(size, mean_resizing=False)
    model.config.tie_word_embeddings = said
    model.requires_grad_(False)


class AddedRows(nn.Module):
    """Trainable offsets for added tokens' rows. At the mean, a token is never the likeliest."""

    def __init__(self, model: hf.PreTrainedModel, added: range) -> None:
        super().__init__()
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self.added = added
        self.inputs = nn.Parameter(torch.zeros(len(added), embedding.weight.shape[1]))
        self.outputs = self.inputs
        if head.weight is not embedding.weight:
            self.outputs = nn.Parameter(torch.zeros(len(added), head.weight.shape[1]))
        for module in model.modules():  # an encoder and a decoder may each have one
            if isinstance(module, nn.Embedding) and module.weight is embedding.weight:
                module.register_forward_hook(self._embed)
        head.register_forward_hook(self._score)

    def changed(self, model: hf.PreTrainedModel) -> dict[str, Tensor]:
        """The model's embedding matrices, with these changes made."""
        changes = {
            model.get_output_embeddings().weight: self.outputs,
            model.get_input_embeddings().weight: self.inputs,
        }
        tensors = {}
        for name, own in vocabulary_tensors(model).items():
            tensors[name] = own.to(torch.float32, copy=True)
            if own in changes:
                tensors[name][self.added.start : self.added.stop] += changes[own].detach()
        return tensors

    def _embed(self, module: nn.Module, args: tuple[Tensor], embedded: Tensor) -> Tensor:
        ids = torch.arange(self.added.start, self.added.stop, device=embedded.device)
        change = (args[0][..., None] == ids).to(self.inputs.dtype) @ self.inputs
        return embedded + (change * getattr(module, "embed_scale", 1.0)).to(embedded.dtype)

    def _score(self, module: nn.Module, args: tuple[Tensor], logits: Tensor) -> Tensor:
        change = args[0] @ self.outputs.to(logits.dtype).T
        margins = self.added.start, logits.shape[-1] - self.added.stop
        return logits + nn.functional.pad(change, margins)
