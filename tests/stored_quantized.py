"""Tiny checkpoints that are stored quantised, and transformers' own reading of them."""

import json
import math
import shutil
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from ray_rlhf.models.quantization.weights import bitsandbytes
from tests import tiny

NF4_OPTIONS = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4")


def by_bitsandbytes(name, **options):
    bitsandbytes()
    return tiny.auto_class(hf.AutoConfig.from_pretrained(name)).from_pretrained(
        name, quantization_config=hf.BitsAndBytesConfig(**options), device_map="cpu"
    )


def unpacked(model):
    """With AVX-512, bitsandbytes misreads rows that are not whole blocks, so each is one row."""
    shapes = {}
    for name, tensor in model.named_parameters():
        if (state := getattr(tensor, "quant_state", None)) and state.shape[-1] % state.blocksize:
            shapes[name] = state.shape
            state.shape = torch.Size([1, math.prod(state.shape)])
    model = model.dequantize(torch.float32)
    for name, shape in shapes.items():
        tensor = model.get_parameter(name)
        tensor.data = tensor.data.reshape(shape)
    return model


def in_bitsandbytes(plain, folder, **options):
    """transformers writes it, in files so small that some scales lie apart from their codes."""
    by_bitsandbytes(plain, **options).save_pretrained(folder, max_shard_size="2KB")
    tiny.tokenizer().save_pretrained(folder)
    return unpacked(hf.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu"))


def in_fp8(plain, folder, block):
    """transformers quantises to FP8 only on a GPU, so this writes the layout that it reads."""

    def tensors(name, matrix):
        if not (name.endswith("proj.weight") and ".layers." in name):
            return {name: matrix}
        rows, columns = block or matrix.shape
        blocks = matrix.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scales).reshape(matrix.shape).to(torch.float8_e4m3fn)
        return {name: codes, f"{name}_scale_inv": scales[:, 0, :, 0] if block else scales.squeeze()}

    return _rewritten(plain, folder, tensors, quant_method="fp8", weight_block_size=block)


def in_mxfp4(plain, folder):
    """gpt-oss's layout, with random codes. Its library also quantises only on a GPU."""
    draw = torch.Generator().manual_seed(0)

    def tensors(name, matrices):
        if matrices.dim() != 3:
            return {name: matrices}
        experts, inputs, outputs = matrices.shape
        shape, how = (experts, outputs, inputs // 32), dict(generator=draw, dtype=torch.uint8)
        codes, powers = (
            torch.randint(256, (*shape, 16), **how),
            torch.randint(121, 125, shape, **how),
        )
        return {f"{name}_blocks": codes, f"{name}_scales": powers}

    return _rewritten(plain, folder, tensors, quant_method="mxfp4")


def declare(folder, **quantization):
    config = Path(folder, "config.json")
    stored = json.loads(config.read_text()) | {"quantization_config": quantization}
    config.write_text(json.dumps(stored))


def _rewritten(plain, folder, tensors, **quantization):
    weights, stored = Path(shutil.copytree(plain, folder), "model.safetensors"), {}
    for name, tensor in load_file(weights).items():
        stored |= {key: value.clone() for key, value in tensors(name, tensor).items()}
    save_file(stored, weights, {"format": "pt"})
    declare(folder, **quantization)
    scheme = {"fp8": hf.FineGrainedFP8Config, "mxfp4": hf.Mxfp4Config}[quantization["quant_method"]]
    return hf.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=scheme(dequantize=True)
    ).float()
