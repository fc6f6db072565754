import pytest
import torch

from ray_rlhf.models.loading.base import load_base, merged_base
from ray_rlhf.models.loading.pretrained import save_model
from ray_rlhf.models.quantization import correction
from ray_rlhf.models.quantization.weights import QuantizedWeight
from tests import kit, tiny
from tests.stored_quantized import NF4_OPTIONS, by_bitsandbytes, unpacked

NF4 = "model.quantization=nf4"
SAMPLES = [kit.sample([5, 6, 7], [8, 9, 10]), kit.sample([20], [21, 22])]


@pytest.mark.parametrize("width", [32, 48, 96, 128])
def test_nf4_is_accurate_at_any_width(width):
    draw = torch.Generator().manual_seed(0)
    matrix = torch.randn(64, width, generator=draw) * torch.rand(64, 1, generator=draw)
    unpacked = QuantizedWeight.of(matrix, kit.settings("none", NF4).model).matrix()
    assert (unpacked - matrix).norm() < 0.12 * matrix.norm()


@pytest.mark.parametrize(
    ("architecture", "double"), [("gpt2", False), ("llama", True), ("opt", False), ("t5", False)]
)
def test_nf4_is_transformers_own(tmp_path, architecture, double):
    name = tiny.language_model(tmp_path, architecture)
    config = kit.settings(name, NF4, f"model.double_quantization={double}")
    found = kit.policy(config)(kit.tokens(SAMPLES)).logprobs
    theirs = unpacked(by_bitsandbytes(name, **NF4_OPTIONS, bnb_4bit_use_double_quant=double))
    kit.assert_close(found, kit.plain_logprobs(theirs, SAMPLES))
    assert not torch.allclose(found, kit.plain_logprobs(tiny.plain(name), SAMPLES), atol=0.01)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_after_sampling_the_gradient_is_that_of_a_plain_model_with_those_weights(
    gpt2, tmp_path, kind
):
    config = kit.settings(gpt2, f"model.quantization={kind}")
    save_model(merged_base(config.model).model, tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    quantized, plain = (kit.policy(one) for one in (config, kit.settings(str(tmp_path))))
    for policy in (quantized, plain):
        kit.disturb(policy)
    samples = kit.uncached(kit.draw(kit.sampler(config, quantized)))
    for policy in (quantized, plain):
        logprobs = policy(kit.tokens(samples)).logprobs
        kit.assert_close(logprobs, kit.sampled_logprobs(samples))
        logprobs.sum().backward()
    for name, tensor in quantized.trainable["policy"].items():
        kit.assert_close(tensor.grad, plain.trainable["policy"][name].grad, within=1e-3)


@pytest.mark.parametrize(("kind", "bits"), [("nf4", 4), ("int8", 8)])
def test_only_the_codes_are_held(gpt2, kind, bits):
    config = kit.settings(gpt2, f"model.quantization={kind}")
    layer = load_base(config.model).model.transformer.h[0].mlp.c_fc
    assert layer.quantized.codes.nbytes == 32 * 128 * bits // 8
    assert layer.weight.untyped_storage().nbytes() == 4


@pytest.mark.parametrize("shape", [(48, 64), (128, 32)])
def test_the_lora_weights_are_the_best_of_their_rank(shape):
    draw, config = (
        torch.Generator().manual_seed(0),
        kit.settings("none", NF4, "lora.loftq_rounds=1"),
    )
    matrix, inputs = torch.randn(shape, generator=draw), torch.randn(200, shape[1], generator=draw)
    inputs *= torch.logspace(-1, 1, shape[1])
    error, gram = matrix - QuantizedWeight.of(matrix, config.model).matrix(), inputs.T @ inputs
    root = torch.linalg.cholesky(gram + 0.01 * gram.diagonal().mean() * torch.eye(shape[1]))
    fits = (
        (correction.loftq(matrix, config.model, config.lora)[1], torch.eye(shape[1])),
        (correction.calibrated(matrix, gram, config.model, config.lora), root),
    )
    for lora_weights, weight in fits:
        left, values, right = torch.linalg.svd(error @ weight, full_matrices=False)
        best = (left[:, :4] * values[:4]) @ right[:4] @ weight.inverse()
        kit.assert_close(lora_weights.scale * lora_weights.lora_B @ lora_weights.lora_A, best)


@pytest.mark.parametrize("matrix", [torch.zeros(8, 64), torch.linspace(-1, 2, 512).view(8, 64)])
@pytest.mark.parametrize("gram", [torch.zeros(64, 64), torch.ones(64, 64)])
def test_too_few_rows_give_a_finite_fit_that_can_learn(matrix, gram):
    config = kit.settings("none", NF4)
    lora_weights = correction.calibrated(matrix, gram, config.model, config.lora)
    assert lora_weights.lora_A.isfinite().all() and (lora_weights.lora_B.norm(dim=0) > 0).all()
