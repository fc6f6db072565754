"""LoRA weights that correct a layer's quantisation error: LoftQ's, and calibrated ones."""

import torch
from torch import Tensor

from ray_rlhf.config.model import LoraSettings, ModelSettings
from ray_rlhf.models.lora.layers import LoraWeights
from ray_rlhf.models.quantization.weights import QuantizedWeight

_DAMPING = 0.01  # of the Gram matrix's mean diagonal
_ROUNDING = 2**-8  # bfloat16's


def rounded(matrix: Tensor, settings: ModelSettings) -> Tensor:
    """The matrix after quantising and dequantising. Quantising it again changes no code."""
    return QuantizedWeight.of(
        matrix, settings.model_copy(update={"double_quantization": False})
    ).matrix()


def on_grid(matrix: Tensor, settings: ModelSettings) -> bool:
    """Whether quantising loses almost nothing. LoRA weights fitted to no error would not learn."""
    error = matrix.float() - rounded(matrix, settings).float()
    return bool(error.norm() <= _ROUNDING * matrix.float().norm())


def loftq(
    matrix: Tensor, settings: ModelSettings, lora: LoraSettings
) -> tuple[Tensor, LoraWeights]:
    """LoftQ (Li et al. 2023): the matrix to quantise instead of this one, and the LoRA weights."""
    stored, lora_weights = matrix, _fit(_error(matrix, matrix, settings), lora)
    for _ in range(lora.loftq_rounds - 1):
        rest = matrix - lora_weights.scale * lora_weights.lora_B @ lora_weights.lora_A
        stored = rounded(rest.to(matrix.dtype), settings)
        lora_weights = _fit(_error(matrix, stored, settings), lora)
    return stored, lora_weights


def calibrated(
    matrix: Tensor, gram: Tensor, settings: ModelSettings, lora: LoraSettings
) -> LoraWeights:
    """The weights with the least error in the layer's outputs, given its inputs' Gram matrix."""
    gram = gram.double().nan_to_num(0, 0, 0)
    gram.diagonal().add_(_DAMPING * gram.diagonal().mean() + 1e-12)
    root = torch.linalg.cholesky(gram / gram.diagonal().mean()).float()
    return _fit(_error(matrix, matrix, settings), lora, root)


def _error(wanted: Tensor, stored: Tensor, settings: ModelSettings) -> Tensor:
    return wanted.float() - QuantizedWeight.of(stored, settings).matrix().float()


def _fit(error: Tensor, lora: LoraSettings, root: Tensor | None = None) -> LoraWeights:
    """The best fit of `error @ root` is its projection on some directions, so `root` cancels."""
    directions = _top_directions(error if root is None else error @ root, lora.rank)
    parts = directions.T @ error / lora.scale
    sizes = parts.norm(dim=1).clamp(min=1e-8).sqrt()  # split evenly, so that both A and B learn
    return LoraWeights(
        (parts / sizes[:, None]).contiguous(), (directions * sizes).contiguous(), lora.scale
    )


def _top_directions(matrix: Tensor, count: int) -> Tensor:
    """Left singular vectors, from the smaller Gram matrix, which is much quicker than an SVD."""
    matrix = matrix / matrix.abs().max().clamp(min=1e-30)
    if len(matrix) <= matrix.shape[1]:
        return torch.linalg.eigh(matrix @ matrix.T).eigenvectors[:, -count:].flip(1)
    return torch.linalg.qr(matrix @ _top_directions(matrix.T, count)).Q
