import random
from itertools import accumulate, product

import pytest
import torch

from ray_rlhf.config.model import ModelSettings
from ray_rlhf.kernels.packed_matmul import packed_matmul, serves
from ray_rlhf.models.quantization.weights import QuantizedWeight
from tests.cuda import simulated_cuda

KINDS = ["plain", "int8", "nf4", "double"]
SIZES = [(192, 64), (70, 576), (8, 128), (37, 45), (640, 24), (128, 320)]


@pytest.fixture
def launch():
    return pytest.importorskip("ray_rlhf.kernels.triton_matmul").launch


def stored(matrix, kind):
    """The codes, the scales, and the matrix that bitsandbytes unpacks from them."""
    if kind == "plain":
        return matrix, (), matrix
    quantization = "int8" if kind == "int8" else "nf4"
    settings = ModelSettings(
        name="none", quantization=quantization, double_quantization=kind == "double"
    )
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes would compile for each shape
        weight = QuantizedWeight.of(matrix, settings, shapes_only=matrix.is_meta)
        return weight.codes, weight.scales, weight.matrix()


@pytest.mark.parametrize("path", ["torch", "triton"])
@pytest.mark.parametrize(("kind", "grouped", "transposed"), [*product(KINDS, *[[False, True]] * 2)])
def test_it_multiplies_by_what_bitsandbytes_unpacks(request, path, kind, grouped, transposed):
    multiply = packed_matmul
    if path == "triton":
        interpreted, launch = map(request.getfixturevalue, ("interpreted", "launch"))
        multiply = lambda *arguments: interpreted(launch, *arguments)  # noqa: E731
    choose = random.Random(f"{kind} {grouped} {transposed}")
    generator = torch.Generator().manual_seed(0)
    for size in choose.sample(SIZES, 3):
        dtype, within = choose.choice([(torch.float32, 1e-4), (torch.float16, 1e-2)])
        inputs, outputs = size if transposed else size[::-1]
        counts = choose.sample([0, 0, 1, 2, 17, 70], 4) if grouped else [choose.choice([1, 17, 70])]
        shape = (len(counts), *size) if grouped else size
        matrix = (torch.randn(shape, generator=generator) / inputs**0.5).to(dtype)
        codes, scales, matrix = stored(matrix, kind)
        x = torch.randn(sum(counts), 2 * inputs, generator=generator).to(dtype)[:, ::2]
        bias = torch.randn(outputs, generator=generator).to(dtype) if choose.randrange(2) else None
        by_input = (matrix if transposed else matrix.mT).double().reshape(-1, inputs, outputs)
        runs = zip(x.double().split(counts), by_input, strict=True)
        expected = torch.cat([rows @ own for rows, own in runs]) + (0 if bias is None else bias)
        ends = torch.tensor([*accumulate(counts)], dtype=torch.int32) if grouped else None
        found = multiply(x, codes, scales, shape, transposed, bias, ends)
        assert found.dtype == dtype
        torch.testing.assert_close(found.double(), expected, atol=within, rtol=0)


def test_experts_without_tokens_are_not_read(interpreted, launch):
    """Only the first expert has memory behind it."""
    matrix, x = torch.randn(1, 256, 256), torch.randn(40, 256)
    ends = torch.full((500,), 40, dtype=torch.int32)
    found = interpreted(launch, x, matrix, (), (500, 256, 256), False, None, ends)
    torch.testing.assert_close(found, x @ matrix[0].T, atol=1e-3, rtol=0)


def shapes(kind, shape, rows, transposed=False, dtype=torch.bfloat16):
    codes, scales, _ = stored(torch.empty(shape, dtype=dtype, device="meta"), kind)
    x = torch.empty(rows, shape[-2 if transposed else -1], dtype=dtype, device="meta")
    ends = torch.empty(shape[0], dtype=torch.int32, device="meta") if len(shape) == 3 else None
    return x, codes, scales, shape, transposed, None, ends


@pytest.mark.parametrize(
    ("capability", "problem"),
    [
        (75, ("int8", (4096, 2560), 8, False, torch.float16)),
        (80, ("int8", (2560, 9728), 64)),
        (80, ("plain", (128, 8, 2048), 512)),  # the experts' lora_A
        (80, ("nf4", (128, 2048, 768), 512)),
        (89, ("plain", (8, 28672, 4096), 512)),
        (89, ("double", (32, 2880, 5760), 1024, True)),
        (89, ("nf4", (1536, 576), 64, False, torch.float32)),
        (89, ("double", (4096, 4545), 64)),
        (90, ("double", (128, 1536, 2048), 512)),
    ],
)
def test_it_compiles_for_real_gpus(compiled, launch, capability, problem):
    kernel, *_ = compiled(capability, launch, *shapes(*problem))
    on_tensor_cores = "mma" in kernel.asm["ptx"]
    assert on_tensor_cores or capability == 75 or torch.float32 in problem


def test_two_compilations_serve_every_layer_and_batch(compiled, launch):
    sizes = [(512, 512), (4096, 2560), (151936, 2560)]  # the first is the self-check's
    problems = [("int8", size, rows) for size in sizes for rows in (1, 3, 16, 17, 90, 256)]
    kernels = [kernel for each in problems for kernel in compiled(90, launch, *shapes(*each))]
    assert len({kernel.hash for kernel in kernels if kernel.name == "_multiply"}) == 2
    assert len({kernel.hash for kernel in kernels}) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_it_serves_few_rows_on_the_device(kind, dtype):
    _, *weights = shapes(kind, (40, 24), 1, dtype=dtype)
    assert not serves(torch.ones(8, 24, dtype=dtype), *weights)
    with simulated_cuda():
        rows = torch.ones(257, 24, dtype=dtype, device="cuda")
        assert serves(rows[:256], *weights) and not serves(rows, *weights)
