import pytest
import torch

from ray_rlhf.kernels.grouped_mm import grouped_mm

COUNTS = [3, 0, 18, 1]
ENDS = torch.tensor(COUNTS).cumsum(0).int()


def product_and_gradients(multiply, inputs, outputs, by_output, dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = (22, inputs), (4, outputs, inputs) if by_output else (4, inputs, outputs)
    x, stored = (torch.randn(s, generator=generator).to(dtype).requires_grad_() for s in shapes)
    y = multiply(x, stored.mT if by_output else stored, ENDS)
    return y, *torch.autograd.grad(y.square().sum(), (x, stored))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("by_output", [False, True])
def test_on_a_cpu_it_is_torchs_own_bit_for_bit(by_output, dtype):
    def torchs(x, matrices, ends):
        return torch.nn.functional.grouped_mm(x, matrices, offs=ends)

    found, expected = (
        product_and_gradients(multiply, 136, 24, by_output, dtype)
        for multiply in (grouped_mm, torchs)
    )
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("by_output", [False, True])
@pytest.mark.parametrize("sizes", [(7, 5), (8, 3), (1, 8)])
def test_it_takes_sizes_that_torch_refuses(sizes, by_output):
    def plainly(x, matrices, _):
        return torch.cat([rows @ own for rows, own in zip(x.split(COUNTS), matrices, strict=True)])

    found, expected = (
        product_and_gradients(multiply, *sizes, by_output, torch.float32)
        for multiply in (grouped_mm, plainly)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)
