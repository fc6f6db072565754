"""The embedding rows of tokens that the model never learned: added ones, and untrained ones."""

import torch
import transformers as hf
from torch import Tensor, nn

from ray_rlhf.core.errors import InputError
from ray_rlhf.models.loading.lazy import read, replace_tensors
from ray_rlhf.models.lora.files import StoredAdapter
from ray_rlhf.models.modules import vocabulary_tensors

# Two rows are alike if their distance is under this share of the mean distance. SmolLM2-135M's
# <|im_end|> is at 0.016 from its nearest row, and at 0.15 after instruction tuning.
_ALIKE = 0.07
_ROWS_AT_ONCE = 4096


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


@torch.no_grad()
def untrained_tokens(model: hf.PreTrainedModel, candidates: list[int]) -> list[int]:
    """Those whose row in the output head is like another token's, the mean row or zero.

    Tokens that were never a target all get the same gradient, so their rows end up alike. No
    hidden state can then make one of them likely, however the blocks are trained.
    """
    head = model.get_output_embeddings()
    if not candidates or head is None or head.weight.is_meta:
        return []
    chunks = head.weight.split(_ROWS_AT_ONCE)
    mean = torch.stack([chunk.float().sum(0) for chunk in chunks]).sum(0) / len(head.weight)
    own = head.weight[candidates].float() - mean
    nearest = torch.minimum(own.norm(dim=1), (own + mean).norm(dim=1))
    total, ids = torch.zeros_like(nearest), torch.tensor(candidates, device=own.device)
    for number, chunk in enumerate(chunks):
        distances = torch.cdist(own, chunk.float() - mean)
        total += distances.sum(1)
        is_itself = (ids - number * _ROWS_AT_ONCE)[:, None] == torch.arange(len(chunk)).to(ids)
        nearest = torch.minimum(nearest, distances.masked_fill(is_itself, torch.inf).amin(1))
    return ids[nearest < _ALIKE * total / len(head.weight)].tolist()


class AddedRows(nn.Module):
    """Trainable offsets for some tokens' rows in the embeddings and the output head."""

    ids: Tensor

    def __init__(self, model: hf.PreTrainedModel, tokens: list[int]) -> None:
        super().__init__()
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self.register_buffer("ids", torch.tensor(tokens), persistent=False)
        self.inputs = nn.Parameter(torch.zeros(len(tokens), embedding.weight.shape[1]))
        self.outputs = self.inputs
        if head.weight is not embedding.weight:
            self.outputs = nn.Parameter(torch.zeros(len(tokens), head.weight.shape[1]))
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
                tensors[name][self.ids] += changes[own].detach()
        return tensors

    def _embed(self, module: nn.Module, args: tuple[Tensor], embedded: Tensor) -> Tensor:
        change = (args[0][..., None] == self.ids).to(self.inputs.dtype) @ self.inputs
        return embedded + (change * getattr(module, "embed_scale", 1.0)).to(embedded.dtype)

    def _score(self, module: nn.Module, args: tuple[Tensor], logits: Tensor) -> Tensor:
        return logits.index_add(-1, self.ids, args[0] @ self.outputs.to(logits.dtype).T)
