import random
from types import SimpleNamespace

import pytest
import torch

from ray_rlhf.core import notices
from ray_rlhf.kernels import cpu_attention
from ray_rlhf.kernels import paged_attention as module
from ray_rlhf.kernels.paged_attention import PAGE, paged_attention, serves
from tests.cuda import simulated_cuda

WIDTHS = [(8, 8), (64, 64), (80, 80), (96, 96), (192, 128), (256, 256)]


@pytest.fixture
def launch():
    return pytest.importorskip("ray_rlhf.kernels.triton_attention").launch


def batch(seed, dtype):
    """The arguments, the right output, and the right cache afterwards.

    The first row is padding, and so is the last. The others share their first pages.
    """
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    kv_heads, group = choose.choice([(1, 1), (2, 3), (1, 17), (2, 4)])
    (key_width, value_width), window = WIDTHS[seed % len(WIDTHS)], choose.choice([0, 0, 1, 20, 520])
    shared, width = choose.randrange(3), choose.choice([6, 50])
    lengths = [shared * PAGE + 1, width * PAGE, choose.randrange(shared * PAGE, width * PAGE) + 1]
    free = choose.sample(range(1, 3 * width + 1), 3 * width)
    prefix = [free.pop() for _ in range(shared)]
    owned = [prefix + [free.pop() for _ in range(shared * PAGE, n, PAGE)] for n in lengths]
    lengths, owned = [1, *lengths, 1], [[0], *owned, [0]]

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    query = draw(kv_heads * group, 5, key_width).transpose(0, 1)
    key, value = draw(5, kv_heads, 2 * key_width)[..., ::2], draw(5, kv_heads, value_width)
    key[-1], value[-1] = key[0], value[0]  # either padding row may be the one that is stored
    caches = [draw(kv_heads, 3 * width + 1, PAGE, size) for size in (key_width, value_width)]
    table = torch.full((5, width + 3), 2**30, dtype=torch.int32)[:, :width]
    used = torch.zeros(3 * width + 1, PAGE, dtype=torch.bool)
    slots = []
    for row, (pages, length) in enumerate(zip(owned, lengths, strict=True)):
        table[row, : len(pages)] = torch.tensor(pages)
        slots.append([pages[token // PAGE] * PAGE + token % PAGE for token in range(length)])
        slots[row] = slots[row][-window:]
        used.view(-1)[slots[row][:-1]] = True
    for cache in caches:
        cache[:, ~used] = torch.nan

    after, outputs = [cache.clone() for cache in caches], []
    for row, own in enumerate(slots):
        for cache, new in zip(after, (key, value), strict=True):
            cache.flatten(1, 2)[:, own[-1]] = new[row]
        seen = (cache.flatten(1, 2)[:, own].double().repeat_interleave(group, 0) for cache in after)
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs.append(attend(query[row, :, None].double(), *seen, scale=0.2)[:, 0])
    arguments = query, key, value, *caches, table, torch.tensor(lengths) - 1, window, 0.2
    return arguments, torch.stack(outputs), after


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("path", ["torch", "triton"])
def test_each_row_attends_over_its_own_tokens(request, path, seed):
    dtype, within = (torch.float32, 2e-5) if seed < 6 else (torch.float16, 4e-3)
    arguments, expected, caches = batch(seed, dtype)
    if path == "torch":
        found = paged_attention(*arguments)
    else:
        launch = request.getfixturevalue("launch")
        found = request.getfixturevalue("interpreted")(launch, *arguments)
    assert found.dtype == dtype and found.is_contiguous()
    torch.testing.assert_close(found.double(), expected, atol=within, rtol=0)
    torch.testing.assert_close(list(arguments[3:5]), caches, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("seed", "dtype", "within"),
    [(0, torch.float32, 2e-5), (4, torch.bfloat16, 2e-2), (8, torch.float16, 4e-3)],
)
def test_the_cpp_kernel_attends_over_each_rows_own_tokens(seed, dtype, within):
    (*tensors, table, positions, window, scale), expected, caches = batch(seed, dtype)
    found = cpu_attention.paged_attention(*tensors, table.contiguous(), positions, window, scale)
    torch.testing.assert_close(found.double(), expected, atol=within, rtol=0)
    torch.testing.assert_close(tensors[3:], caches, atol=0, rtol=0, equal_nan=True)


def test_the_operator_declares_what_it_does():
    query, key, value, keys, values, *rest = batch(0, torch.float32)[0]
    arguments = query, key, value, keys.nan_to_num(), values.nan_to_num(), *rest
    torch.library.opcheck(paged_attention, arguments, test_utils=("test_schema", "test_faketensor"))


def shapes(dtype, heads, kv_heads, key_width, value_width, rows=4, pages=2**18, width=64, window=0):
    with torch.device("meta"):
        sizes = (heads, key_width), (kv_heads, key_width), (kv_heads, value_width)
        new = [torch.empty(rows, *size, dtype=dtype) for size in sizes]
        caches = [torch.empty(kv_heads, pages, PAGE, size, dtype=dtype) for _, size in sizes[1:]]
        table = torch.empty(rows, width, dtype=torch.int32)
        return *new, *caches, table, torch.empty(rows, dtype=torch.int64), window, 0.1


@pytest.mark.parametrize(
    ("capability", "dtype", "sizes"),
    [
        (75, torch.float16, (32, 8, 128, 128)),
        (80, torch.bfloat16, (32, 32, 80, 80)),
        (89, torch.bfloat16, (16, 8, 256, 256)),
        (89, torch.float32, (9, 3, 64, 64)),
        (90, torch.bfloat16, (16, 16, 192, 128)),
    ],
)
def test_it_compiles_for_real_gpus(compiled, launch, capability, dtype, sizes):
    kernels = compiled(capability, launch, *shapes(dtype, *sizes))
    assert [kernel.name for kernel in kernels] == ["_attend", "_merge"]


def test_one_compilation_serves_every_batch_and_a_full_gpu_gets_one_launch(compiled, launch):
    batches = [(64, 2**18, 512, 0), (1, 1, 1, 1), (3, 77, 33, 0), (16, 160, 256, 1024)]
    launches = [
        compiled(90, launch, *shapes(torch.bfloat16, 32, 8, 128, 128, *batch)) for batch in batches
    ]
    assert [len(kernels) for kernels in launches] == [1, 1, 2, 2]
    assert len({kernel.hash for kernels in launches for kernel in kernels}) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_it_serves_the_device_and_not_the_cpu(monkeypatch, dtype):
    monkeypatch.setattr(module.check, "verdicts", {})
    layer = SimpleNamespace(heads=6, kv_heads=2, key_width=24, value_width=16)
    assert not serves(layer, torch.ones(1, dtype=dtype))
    with simulated_cuda() as device:
        like = torch.ones(1, dtype=dtype, device="cuda")
        assert serves(layer, like) and not notices.take()
        reads = device.reads
        assert serves(layer, like) and device.reads == reads
