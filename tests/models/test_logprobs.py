import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ray_rlhf.models.loading.saving import save_result
from ray_rlhf.models.logprobs import CHUNK_ROWS, token_logprobs
from tests import kit, tiny


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


def test_a_vocabulary_of_250_000_in_chunk_sized_memory(tmp_path):
    name = tiny.language_model(tmp_path / "base", "gpt2", vocab_size=250_000)
    policy = kit.policy(kit.settings(name))
    kit.disturb(policy)
    save_result(policy, tmp_path)
    torch.manual_seed(0)
    samples = [kit.sample([5, 6], torch.randint(250_000, (100,)).tolist()) for _ in range(3)]

    saved = []
    with (
        LargestTensor() as largest,
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t),
    ):
        logprobs = policy(kit.tokens(samples)).logprobs
        logprobs.mean().backward()
    assert largest.size <= CHUNK_ROWS["cpu"] * 250_000 < len(logprobs) * 250_000
    assert {shape for shape in saved if 250_000 in shape} <= {(32, 250_000), (250_000, 32)}

    model = tiny.plain(name, tmp_path).requires_grad_(True)
    expected = kit.plain_logprobs(model, samples)
    expected.mean().backward()
    kit.assert_close(logprobs, expected)
    for path, lora_weights in policy.adapters["policy"].items():
        layer = model.base_model.model.get_submodule(path)
        kit.assert_close(lora_weights.lora_B.grad, layer.lora_B.default.weight.grad)


@pytest.mark.parametrize("seed", range(8))
def test_any_shape_temperature_and_upstream_gradient(seed):
    torch.manual_seed(seed)
    rows, size = torch.randint(1, 400, (2,)).tolist()
    head = torch.nn.Linear(8, size).requires_grad_(False)
    hidden, tokens = torch.randn(rows, 8, requires_grad=True), torch.randint(size, (rows,))
    temperature, upstream = 0.3 + 0.2 * seed, torch.randn(rows)

    ours = token_logprobs(head, hidden, tokens, temperature)
    plain = -torch.nn.functional.cross_entropy(head(hidden) / temperature, tokens, reduction="none")
    kit.assert_close(ours, plain)
    kit.assert_close(*(torch.autograd.grad(each, hidden, upstream)[0] for each in (ours, plain)))


def test_a_bfloat16_head_is_accurate_when_all_logits_lie_near_minus_100(tmp_path):
    """As gpt2's do. bfloat16 steps by 0.5 there."""

    def offset(model):
        model.lm_head.weight[:, 0] = -1.0

    name = tiny.language_model(tmp_path, "llama", offset)
    policy = kit.policy(kit.settings(name, "model.dtype=bfloat16"))
    weight = policy.model.get_output_embeddings().weight
    hidden = torch.randn(64, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    hidden[:, 0] = 100
    exact = hidden.double() @ weight.double().T
    assert exact.max() < -90

    def error(logits):
        return (logits.double().log_softmax(1) - exact.log_softmax(1)).abs().mean()

    assert error(policy.backbone.logits(hidden)) < 0.005 < 0.1 < error(hidden @ weight.T)
