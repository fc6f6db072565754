"""The Gram matrices of layers' inputs, in one pass that holds one block's at a time."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

from ray_rlhf.core import hardware
from ray_rlhf.core.internals.torch import tree_map_only
from ray_rlhf.core.records import Tokens
from ray_rlhf.models.batching import pad
from ray_rlhf.models.loading.lazy import read, replace_tensors, set_parameter
from ray_rlhf.models.modules import decoder_blocks

_ROW_TOKENS, _ALL_TOKENS = 256, 8192  # with many rows, each is cut shorter


class _Done(Exception):
    """The last block has run, and no logits are needed."""


@torch.no_grad()
def for_each_gram(
    model: hf.PreTrainedModel,
    paths: Sequence[str],
    rows: Sequence[Tokens],
    use: Callable[[str, Tensor | None], None],
) -> None:
    """Call `use` for each layer, while its block is read and on the device."""
    inputs, masks = _batch(model, rows)
    device, blocks = hardware.device(), decoder_blocks(model)
    layers = {model.get_submodule(path): path for path in paths}
    grams: dict[nn.Module, Tensor] = {}
    stored: dict[str, Tensor] = {}  # the running block's parameters, as they were
    in_blocks = {*blocks.parameters(), *blocks.buffers()}
    replace_tensors(model, lambda tensor: tensor if tensor in in_blocks else read(tensor))

    def count(layer: nn.Module, args: tuple[Tensor]) -> None:
        x = args[0].flatten(0, -2).float()
        real = next((mask.flatten() for mask in masks if mask.numel() == len(x)), None)
        x = x if real is None else x[real.to(device)]  # an expert sees only some tokens
        grams[layer] = x.T @ x + grams.get(layer, 0)

    def enter(block: nn.Module, args: Any, kwargs: Any) -> Any:
        stored.clear()
        stored.update(block.named_parameters())
        replace_tensors(block, lambda tensor: read(tensor).to(device))
        return tree_map_only(Tensor, partial(Tensor.to, device=device), (args, kwargs))

    def leave(block: nn.Module, _: Any, output: Any) -> Any:
        for layer in filter(layers.__contains__, block.modules()):
            use(layers[layer], grams.pop(layer, None))
        for name, tensor in stored.items():
            set_parameter(block, name, tensor)
        if block is blocks[-1]:
            raise _Done
        return tree_map_only(Tensor, Tensor.cpu, output)

    with ExitStack() as hooks, suppress(_Done):
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(count))
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(leave))
        model.config.use_cache = False
        model(**inputs)


def _batch(model: hf.PreTrainedModel, rows: Sequence[Tokens]) -> tuple[Any, list[Tensor]]:
    """The model's inputs, and where they are not padding."""
    most = max(min(_ROW_TOKENS, _ALL_TOKENS // len(rows)), 1)
    if not model.config.is_encoder_decoder:
        ids, mask = pad([row.ids[-most:] for row in rows])
        return dict(input_ids=ids, attention_mask=mask.long()), [mask]
    ids, mask = pad([row.ids[: row.spans[0][0] if row.spans else None][-most:] for row in rows])
    # A prompt has no response yet, so the decoder reads the prompt too.
    start = model.generation_config.decoder_start_token_id
    answers, own = pad([[start, *(row.scored or row.ids)[:most]] for row in rows])
    return dict(input_ids=ids, attention_mask=mask.long(), decoder_input_ids=answers), [own, mask]
