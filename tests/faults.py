"""Faults to plant in a Llama or in our attention, which the probes must find."""

import torch
from transformers.models.llama import modeling_llama as llama

from ray_rlhf.models.attention.tiled import TiledKernel


def _wrap(monkeypatch, owner, name, wrapper):
    usual = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: wrapper(usual, *args, **kwargs))


def ignored_positions(monkeypatch):
    def count_itself(usual, module, hidden, position_ids):
        return usual(module, hidden, torch.arange(hidden.shape[1])[None])

    _wrap(monkeypatch, llama.LlamaRotaryEmbedding, "forward", count_itself)


def recurrence(monkeypatch):
    def with_previous_token(usual, module, hidden):
        previous = torch.nn.functional.pad(hidden, (0, 0, 1, -1))
        return usual(module, hidden + 0.2 * previous)

    _wrap(monkeypatch, llama.LlamaMLP, "forward", with_previous_token)


def look_ahead(monkeypatch):
    def with_last_token(usual, module, hidden):
        return usual(module, hidden + 0.2 * hidden[:, -1:])

    _wrap(monkeypatch, llama.LlamaMLP, "forward", with_last_token)


def wrong_scale(monkeypatch):
    def sharper(usual, kernel, query, key, value, scale):
        return usual(kernel, query, key, value, 1.02 * scale)

    _wrap(monkeypatch, TiledKernel, "__call__", sharper)


def wrong_scale_in_16_bits(monkeypatch):
    def sharper(usual, kernel, query, key, value, scale):
        return usual(kernel, query, key, value, scale * (1.3 if value.itemsize == 2 else 1))

    _wrap(monkeypatch, TiledKernel, "__call__", sharper)


def crashing_attention(monkeypatch):
    def crash(*_):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(TiledKernel, "__call__", crash)


def side_channel(monkeypatch):
    """Each block also gets the input of the block before it."""

    def with_list(usual, model, *args, **kwargs):
        return usual(model, *args, inputs_so_far=[], **kwargs)

    def with_earlier_input(usual, block, hidden, *args, inputs_so_far, **kwargs):
        earlier = inputs_so_far[-1] if inputs_so_far else 0
        inputs_so_far.append(hidden)
        return usual(block, hidden + 0.2 * earlier, *args, **kwargs)

    _wrap(monkeypatch, llama.LlamaModel, "forward", with_list)
    _wrap(monkeypatch, llama.LlamaDecoderLayer, "forward", with_earlier_input)


def capped_logits(monkeypatch):
    def capped(usual, *args, **kwargs):
        output = usual(*args, **kwargs)
        output.logits = 30 * (output.logits / 30).tanh()
        return output

    _wrap(monkeypatch, llama.LlamaForCausalLM, "forward", capped)
