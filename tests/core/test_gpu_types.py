import pytest

from ray_rlhf import InputError
from ray_rlhf.core.gpu_types import _TYPES, gpu_type

SPELLINGS = {
    "T4": ["Tesla T4", "nvidia-tesla-t4"],
    "V100-16GB": ["V100", "Tesla V100-SXM2-16GB"],
    "V100-32GB": ["Tesla V100-PCIE-32GB"],
    "A10": ["NVIDIA A10"],
    "A10G": ["NVIDIA A10G", "a10g 24gb"],
    "A100-40GB": ["A100", "A100-40G", "NVIDIA A100-PCIE-40GB"],
    "A100-80GB": ["A100-80G", "NVIDIA A100 80GB PCIe", "NVIDIA A100-SXM4-80GB", "a100_80 GB"],
    "H100": ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "nvidia-h100-mega-80gb"],
    "H100 NVL": ["NVIDIA H100 NVL"],
    "RTX 4090": ["NVIDIA GeForce RTX 4090", "rtx4090", "4090"],
    "RTX 6000 Ada": ["NVIDIA RTX 6000 Ada Generation"],
}


def test_each_spelling_finds_its_gpu():
    assert [gpu_type(known.name) for known in _TYPES] == list(_TYPES)
    for name, spellings in SPELLINGS.items():
        assert {gpu_type(spelling).name for spelling in spellings} == {name}


@pytest.mark.parametrize("name", ["", "A100-20GB", "RTX 4090 Laptop GPU", "A100 MIG 1g.10gb"])
def test_a_name_is_never_taken_for_a_gpu_with_other_memory(name):
    with pytest.raises(InputError, match="is not one of T4, V100-16GB"):
        gpu_type(name)
