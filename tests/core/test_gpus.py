"""A GPU that torch cannot use. A script stands in for nvidia-smi."""

import json
import os
import warnings

import pytest
import torch

from ray_rlhf.core.gpus import check_gpus
from tests import kit

OLD = "CUDA initialization: The NVIDIA driver on your system is too old (found version 11040). See"


@pytest.fixture(autouse=True)
def _a_listed_gpu(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla T4, 470.57'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")


def test_an_old_driver_gets_one_message_before_any_download(project, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn(OLD, stacklevel=1))
    (said,) = kit.command("train", "tiny.yaml", "model.name=no/such", status=2).output.splitlines()
    assert "(Tesla T4, driver 470.57)" in said and "too old" in said and "no/such" not in said
    (check,) = json.loads(kit.command("doctor", "--json", status=1).stdout)["checks"]
    assert not check["ok"] and "too old" in check["detail"]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert check_gpus() == []


def test_a_cpu_build_says_so_and_trains(project, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    first, *others = kit.command("train", "offline.yaml").stdout.splitlines()
    assert "built without CUDA, so the CPU is used" in first and "CUDA" not in "".join(others)


@pytest.mark.parametrize(
    ("capability", "usable"), [((6, 1), False), ((8, 6), True), ((10, 0), False), ((13, 0), True)]
)
def test_a_gpu_needs_kernels_of_its_generation(monkeypatch, project, capability, usable):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_90a", "compute_120"])
    if usable:
        assert check_gpus() == []
    else:
        assert "kernels only for sm_80" in kit.command("train", "tiny.yaml", status=2).stderr
