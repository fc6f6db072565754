import random

import pytest
import torch

from ray_rlhf.core.records import Tokens
from ray_rlhf.models.activations.compression import Compressor, allocate_bits
from ray_rlhf.models.activations.low_bit import GROUP, LowBitTensor
from tests import kit, tiny

SEQUENCES = [Tokens(list(range(5, 45)), [(10, 40)]), Tokens(list(range(60, 90)), [(20, 30)])]


def gradient(policy):
    policy.zero_grad()
    with policy.lora_dropout([(1, 40), (2, 30)]):
        logprobs, values, *_ = policy(SEQUENCES)
    (logprobs.sum() + values.sum()).backward()
    return torch.cat([tensor.grad.flatten() for tensor in policy.trained()])


def disturbed(name, *overrides):
    policy = kit.policy(kit.settings(name, *overrides))
    kit.disturb(policy)
    return policy


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("gpt2", ["algorithm.critic=separate", "model.quantization=nf4"]),
        ("llama", ["algorithm.name=sft", "lora.dropout=0.3", "model.num_layers_unfrozen=2"]),
        ("gemma2", ["lora=null"]),
        ("t5", []),
    ],
)
def test_recomputing_gives_the_same_gradient_from_less(tmp_path, architecture, overrides):
    name, found, saved = tiny.language_model(tmp_path, architecture), [], []

    def count(tensor):
        # What a backward pass saves, it frees at once.
        saved[-1] += tensor.numel() * (torch._C._current_graph_task_id() == -1)
        return tensor

    for kind in ("keep", "recompute"):
        policy = disturbed(name, *overrides, f"learner.activations={kind}")
        saved.append(0)
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            found.append(gradient(policy))
    assert torch.equal(*found) and saved[1] < saved[0] / 4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "bloom", "t5"])
def test_compression_keeps_the_gradients_direction(tmp_path, architecture, dtype):
    policy = disturbed(tiny.language_model(tmp_path, architecture), f"model.dtype={dtype}")
    exact, width = gradient(policy), 32 if dtype == "float32" else 16
    for level, bits, cosine in (("L1.1", 9, 0.995), ("L1", 7.5, 0.9)):
        policy.compressor = used = Compressor(level, policy.branch, exact.device)
        assert cosine < torch.cosine_similarity(gradient(policy), exact, 0) < 1
        assert width * used.stored_bytes / used.exact_bytes < bits


def test_measured_bits_beat_even_ones_within_the_same_budget(gpt2):
    policy = disturbed(gpt2, "algorithm.name=sft")
    exact, compressor = gradient(policy), Compressor("L2", policy.branch, torch.device("cpu"))
    found = compressor.measure(lambda: policy(SEQUENCES).logprobs.sum(), policy.trained())
    policy.compressor, compressor.bits_by_site = compressor, allocate_bits(*found, mean=4)
    error = (gradient(policy) - exact).norm()
    assert 32 * compressor.stored_bytes / compressor.exact_bytes < 4.8
    compressor.bits_by_site = dict.fromkeys(compressor.bits_by_site, 4)
    assert error < 0.8 * (gradient(policy) - exact).norm()


def test_a_tensor_that_is_saved_twice_is_stored_once_and_weights_not_at_all():
    class Twice(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).sum() + x.T.sin().sum() + x.view(2, -1).cos().sum()

    block, x = Twice(64, 64), torch.randn(4, 64, requires_grad=True)
    compressor = Compressor("L1", [block], x.device)
    with compressor.compressing():
        block(x * 2)
    assert compressor.exact_bytes == x.nbytes


@pytest.mark.parametrize("bits", range(1, 9))
def test_packed_bits_restore_within_a_step_and_without_bias(bits):
    draw = torch.Generator().manual_seed(bits)
    vector = torch.randn(random.Random(bits).randint(GROUP + 1, 4 * GROUP), generator=draw) + 50
    copies = [LowBitTensor.of(vector, bits, draw) for _ in range(200)]
    errors, step = torch.stack([copy.restored() for copy in copies]) - vector, copies[0].step.max()
    assert errors.abs().max() <= 1.01 * step and errors.mean(0).abs().max() < 0.15 * step
    assert copies[0].nbytes == len(copies[0].low) * (GROUP * bits // 8 + 8)
    assert torch.equal(LowBitTensor.of(torch.ones(5), bits, draw).restored(), torch.ones(5))


@pytest.mark.parametrize("seed", range(10))
def test_bits_keep_to_the_budget_and_follow_the_sensitivity(seed):
    draw = random.Random(seed)
    sensitivity, mean = {str(n): 10 ** draw.uniform(-4, 4) for n in range(9)}, draw.randint(2, 4)
    bits = allocate_bits(sensitivity, dict.fromkeys(sensitivity, 100), mean)
    in_order = [bits[site] for site in sorted(sensitivity, key=sensitivity.get)]
    assert in_order == sorted(in_order) and sum(in_order) == 9 * mean
