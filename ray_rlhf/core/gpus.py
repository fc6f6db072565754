"""Finding out, before anything is downloaded, whether torch can use this machine's GPUs."""

import os
import shutil
import subprocess
import warnings

from ray_rlhf.core.errors import InputError, first_line

_ON_CPU = "To use the CPU, set CUDA_VISIBLE_DEVICES to an empty string"


def check_gpus() -> list[str]:
    """Raise if torch would fail on them. Return a line for the user if it would ignore them."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True)
    if listed.returncode or not listed.stdout.strip():
        return []
    name, _, driver = listed.stdout.splitlines()[0].rpartition(", ")

    import torch

    if not torch.backends.cuda.is_built():
        return [
            f"This machine has a GPU ({name}), but torch {torch.__version__} was built without "
            "CUDA, so the CPU is used. Install a CUDA build of torch to use the GPU"
        ]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            cause = first_line(Warning(caught[0].message)) if caught else "CUDA finds no device"
        elif not _has_kernels(torch.cuda.get_device_capability(), torch.cuda.get_arch_list()):
            cause = f"it has kernels only for {', '.join(torch.cuda.get_arch_list())}"
        else:
            return []
    raise InputError(
        f"torch {torch.__version__} cannot use this machine's GPU ({name}, driver {driver}): "
        f"{cause.partition('. ')[0]}. Update the driver, or install a build of torch that suits "
        f"them. {_ON_CPU}"
    )


def _has_kernels(capability: tuple[int, int], architectures: list[str]) -> bool:
    """A binary runs on later GPUs of its own generation, and PTX on all later ones."""
    for architecture in architectures:
        kind, _, number = architecture.rstrip("af").partition("_")
        built = divmod(int(number), 10)
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return True
    return False
