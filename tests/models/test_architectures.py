import pytest
import torch

from ray_rlhf.models.loading.saving import save_result
from tests import kit, tiny


@pytest.mark.parametrize("unfrozen", [1, -1])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@torch.no_grad()
def test_logprobs_equal_plain_transformers_and_peft(tmp_path, architecture, unfrozen):
    name = tiny.language_model(tmp_path / "base", architecture)
    config = kit.settings(name, f"model.num_layers_unfrozen={unfrozen}", "rollout.temperature=0.7")
    policy = kit.policy(config)
    kit.disturb(policy)
    samples = kit.draw(kit.sampler(config), policy)
    save_result(policy, tmp_path)

    adapted = kit.plain_logprobs(tiny.plain(name, tmp_path), samples, 0.7)
    untouched = kit.plain_logprobs(tiny.plain(name), samples, 0.7)
    assert (adapted - untouched).abs().max() > 0.01
    assert policy.backbone.replays == (unfrozen == 1)
    kit.assert_close(kit.sampled_logprobs(samples), adapted)
    for batch in (samples, kit.uncached(samples)):
        kit.assert_close(policy(kit.tokens(batch)).logprobs, adapted)
        kit.assert_close(policy(kit.tokens(batch), reference=True).logprobs, untouched)


@pytest.mark.parametrize("architecture", ["gpt2", "bloom", "gemma2", "t5"])
def test_gradients_equal_plain_pefts(tmp_path, architecture):
    name = tiny.language_model(tmp_path / "base", architecture)
    config = kit.settings(name, "model.num_layers_unfrozen=1")
    policy = kit.policy(config)
    kit.disturb(policy)
    samples = kit.draw(kit.sampler(config), policy)
    save_result(policy, tmp_path)
    model = tiny.plain(name, tmp_path).requires_grad_(True)

    policy(kit.tokens(samples)).logprobs.mean().backward()
    kit.plain_logprobs(model, samples).mean().backward()
    for path, lora_weights in policy.adapters["policy"].items():
        layer = model.base_model.model.get_submodule(path)
        kit.assert_close(lora_weights.lora_A.grad, layer.lora_A.default.weight.grad)
        kit.assert_close(lora_weights.lora_B.grad, layer.lora_B.default.weight.grad)
