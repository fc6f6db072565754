"""What a GPU has, from its name."""

import re
from typing import NamedTuple

from ray_rlhf.core.errors import InputError


class GpuType(NamedTuple):
    model: str
    sold_as_gb: int
    gib: float  # about what CUDA reports, which is less
    bfloat16: bool = True

    @property
    def name(self) -> str:
        several = sum(other.model == self.model for other in _TYPES) > 1
        return f"{self.model}-{self.sold_as_gb}GB" if several else self.model


_TYPES = (  # a model's smallest comes first, and is meant if the name has no size
    GpuType("T4", 16, 14.5, bfloat16=False),
    GpuType("V100", 16, 15.7, bfloat16=False),
    GpuType("V100", 32, 31.7, bfloat16=False),
    GpuType("V100S", 32, 31.7, bfloat16=False),
    GpuType("L4", 24, 22.0),
    GpuType("A10", 24, 22.0),
    GpuType("A10G", 24, 22.0),
    GpuType("A40", 48, 44.3),
    GpuType("L40", 48, 44.3),
    GpuType("L40S", 48, 44.3),
    GpuType("A100", 40, 39.3),
    GpuType("A100", 80, 79.1),
    GpuType("H100", 80, 79.1),
    GpuType("H100 NVL", 94, 93.0),
    GpuType("H20", 96, 95.0),
    GpuType("H200", 141, 139.7),
    GpuType("H200 NVL", 141, 139.7),
    GpuType("B200", 180, 178.3),
    GpuType("RTX 3090", 24, 23.5),
    GpuType("RTX 4090", 24, 23.5),
    GpuType("RTX 5090", 32, 31.3),
    GpuType("RTX A5000", 24, 23.5),
    GpuType("RTX A6000", 48, 47.3),
    GpuType("RTX 6000 Ada", 48, 47.3),
)
# Words that say nothing of a GPU's memory.
_NOISE = re.compile(r"NVIDIA|TESLA|GEFORCE|RTX|GENERATION|MEGA|PCIE|SXM\d?|HBM\dE?")
_SIZE = re.compile(r"(?<![A-Z\d])(\d+) ?G(?:I?B)?(?![A-Z\d])")


def gpu_type(name: str) -> GpuType:
    """Takes the spellings of nvidia-smi, Ray and the clouds, such as `NVIDIA A100-SXM4-80GB`."""
    size = _SIZE.search(name.upper())
    model = _model(_SIZE.sub("", name.upper(), count=1))
    for known in _TYPES:
        if _model(known.model) == model and (not size or int(size[1]) == known.sold_as_gb):
            return known
    raise InputError(
        f"--gpu-type: '{name}' is not one of {', '.join(known.name for known in _TYPES)}. For "
        "another GPU, give --gpus and --memory"
    )


def _model(name: str) -> str:
    return re.sub(r"[^A-Z\d]", "", _NOISE.sub("", name.upper()))
