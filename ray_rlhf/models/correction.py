"""Factors that make up for a layer's quantisation error: LoftQ's, and calibrated ones."""

import torch
from torch import Tensor

from ray_rlhf.config.model import LoraSettings, ModelSettings
from ray_rlhf.models.overlays import Factors
from ray_rlhf.models.quantization import Packed

_DAMPING = 0.01  # of the Gram matrix's mean diagonal
_ROUNDING = 2**-8  # bfloat16's


def rounded(matrix: Tensor, settings: ModelSettings) -> Tensor:
    """On the grid, where quantising it again, with or without its scales, moves no code."""
    return Packed.of(matrix, settings.model_copy(update={"double_quantization": False})).matrix()


def on_grid(matrix: Tensor, settings: ModelSettings) -> bool:
    """As a checkpoint that was stored in 4 bits is. Factors of next to nothing would not learn."""
    error = matrix.float() - rounded(matrix, settings).float()
    return bool(error.norm() <= _ROUNDING * matrix.float().norm())


def loftq(matrix: Tensor, settings: ModelSettings, lora: LoraSettings) -> tuple[Tensor, Factors]:
    """LoftQ (Li et al. 2023): the matrix to quantise in this one's place, and the factors."""
    stored, factors = matrix, _fit(_error(matrix, matrix, settings), lora)
    for _ in range(lora.loftq_rounds - 1):
        rest = matrix - factors.scale * factors.up @ factors.down
        stored = rounded(rest.to(matrix.dtype), settings)
        factors = _fit(_error(matrix, stored, settings), lora)
    return stored, factors


def calibrated(
    matrix: Tensor, gram: Tensor, settings: ModelSettings, lora: LoraSettings
) -> Factors:
    """The least error in the layer's outputs, for inputs with this Gram matrix."""
    gram = gram.double().nan_to_num(0, 0, 0)
    gram.diagonal().add_(_DAMPING * gram.diagonal().mean() + 1e-12)
    root = torch.linalg.cholesky(gram / gram.diagonal().mean()).float()
    return _fit(_error(matrix, matrix, settings), lora, root)


def _error(wanted: Tensor, stored: Tensor, settings: ModelSettings) -> Tensor:
    return wanted.float() - Packed.of(stored, settings).matrix().float()


def _fit(error: Tensor, lora: LoraSettings, root: Tensor | None = None) -> Factors:
    """The best fit of `error @ root` is its projection on some directions, so `root` cancels."""
    directions = _top_directions(error if root is None else error @ root, lora.rank)
    parts = directions.T @ error / lora.scale
    sizes = parts.norm(dim=1).clamp(min=1e-8).sqrt()  # shared evenly, so that both factors learn
    return Factors(
        (parts / sizes[:, None]).contiguous(), (directions * sizes).contiguous(), lora.scale
    )


def _top_directions(matrix: Tensor, count: int) -> Tensor:
    """Left singular vectors, from the smaller Gram matrix, which is much quicker than an SVD."""
    matrix = matrix / matrix.abs().max().clamp(min=1e-30)
    if len(matrix) <= matrix.shape[1]:
        return torch.linalg.eigh(matrix @ matrix.T).eigenvectors[:, -count:].flip(1)
    return torch.linalg.qr(matrix @ _top_directions(matrix.T, count)).Q
