import sys

import pytest
import torch

from ray_rlhf.core import notices
from ray_rlhf.kernels import self_check
from ray_rlhf.kernels.self_check import SelfCheck

RIGHT = torch.linspace(1, 2, 640).view(40, 16)


def with_one_row(value):
    return lambda _: [(RIGHT.index_fill(0, torch.tensor(7), value).bfloat16(), RIGHT)]


def without_triton(_):
    import triton  # noqa: F401


def without_a_compiler(_):
    raise RuntimeError("Failed to find C compiler.\nMore lines")


@pytest.mark.parametrize(
    ("compare", "cause"),
    [
        (with_one_row(1.0), "differs"),
        (with_one_row(torch.nan), "differs"),
        (without_triton, "triton"),
        (without_a_compiler, "Failed to find C compiler."),
    ],
)
def test_a_fault_is_said_once_with_its_cause(monkeypatch, compare, cause):
    monkeypatch.setitem(sys.modules, "triton", None)
    check = SelfCheck("Triton kernel for sums", compare)
    assert not check.passes(1)
    (said,) = notices.take()
    assert "sums" in said and cause in said and "\n" not in said
    assert not check.passes(1) and not check.passes(2) and not notices.take()


def test_running_out_of_memory_is_raised_and_is_no_verdict():
    errors = [torch.OutOfMemoryError()]

    def compare():
        if errors:
            raise errors.pop()
        return [(RIGHT.bfloat16(), RIGHT)]

    check = SelfCheck("Triton kernel for sums", compare)
    with pytest.raises(torch.OutOfMemoryError):
        check.passes()
    assert check.passes() and not notices.take()


def test_nothing_is_checked_during_a_capture(monkeypatch):
    checked = []
    check = SelfCheck(
        "Triton kernel for sums", lambda variant: checked.append(variant) or [(RIGHT, RIGHT)]
    )
    assert check.passes("early")
    with monkeypatch.context() as patch:
        patch.setattr(self_check, "_capturing", lambda: True)
        assert check.passes("early") and not check.passes("late") and checked == ["early"]
    assert check.passes("late") and not notices.take()
