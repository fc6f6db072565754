import random

import pytest
import torch
import transformers as hf

from ray_rlhf import InputError
from ray_rlhf.models.loading.saving import save_result
from tests import kit, tiny

TOP = "model.num_layers_unfrozen=1"
SAMPLES = [kit.sample([5, 6, 7], [8, 9]), kit.sample([10], [11, 12, 13, 14, 15])]


@pytest.mark.parametrize("model", ["gpt2", "t5"])
@pytest.mark.parametrize("seed", range(4))
def test_batched_equals_one_by_one_whatever_the_tokens(request, model, seed):
    """The special tokens, which padding and T5's start use, turn up as real ones too."""
    name, rng = request.getfixturevalue(model), random.Random(seed)
    samples = [
        kit.sample(*(rng.choices(range(6), k=rng.randint(1, 9)) for _ in range(2)))
        for _ in range(5)
    ]
    logprobs = kit.policy(kit.settings(name))(kit.tokens(samples)).logprobs
    assert len(logprobs) == sum(map(len, kit.response_ids(samples)))
    kit.assert_close(logprobs, kit.plain_logprobs(tiny.plain(name), samples))


def test_the_end_token_is_scored_where_it_is_also_the_pad(tmp_path):
    name = tiny.language_model(tmp_path, "gpt2", pad_token_id=tiny.END)
    tiny.tokenizer(pad_token="<end>").save_pretrained(name)
    samples = [kit.sample([5], [tiny.END]), kit.sample([5, 6], [7, 8, 9, tiny.END])]
    logprobs = kit.policy(kit.settings(name))(kit.tokens(samples)).logprobs
    assert len(logprobs) == 5
    kit.assert_close(logprobs, kit.plain_logprobs(tiny.plain(name), samples))


def test_the_trunk_is_not_run_again_for_cached_samples(gpt2):
    config = kit.settings(gpt2, TOP)
    policy, samples, calls = kit.policy(config), kit.draw(kit.sampler(config)), []
    policy.model.transformer.h[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    policy(kit.tokens(samples)), policy(kit.tokens(samples), reference=True)
    assert not calls
    policy(kit.tokens(kit.uncached(samples)))
    assert calls


@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True}, {"rank_pattern": {"1.attn.c_attn": 2}}]
)
def test_a_starting_adapter_is_the_reference_and_is_joined_to_the_result(tmp_path, gpt2, options):
    start = tiny.peft_adapter(tmp_path / "start", gpt2, **options)
    policy = kit.policy(kit.settings(gpt2, TOP, f"model.adapter={tmp_path}/start"))
    kit.disturb(policy)
    save_result(policy, tmp_path)
    kit.assert_close(
        policy(kit.tokens(SAMPLES), reference=True).logprobs, kit.plain_logprobs(start, SAMPLES)
    )
    joined = tiny.plain(gpt2, tmp_path)
    kit.assert_close(policy(kit.tokens(SAMPLES)).logprobs, kit.plain_logprobs(joined, SAMPLES))


@pytest.mark.parametrize("option", ["lora.scaling=rsqrt", "lora.init=gaussian"])
def test_lora_options_survive_saving(tmp_path, gpt2, option):
    policy = kit.policy(kit.settings(gpt2, option))
    kit.disturb(policy)
    save_result(policy, tmp_path)
    expected = kit.plain_logprobs(tiny.plain(gpt2, tmp_path), SAMPLES)
    kit.assert_close(policy(kit.tokens(SAMPLES)).logprobs, expected)


def test_gaussian_init_has_a_deviation_of_one_over_the_rank(gpt2):
    policy = kit.policy(kit.settings(gpt2, "lora.init=gaussian"))
    downs = torch.cat(
        [lora_weights.lora_A.flatten() for lora_weights in policy.adapters["policy"].values()]
    )
    assert downs.std().item() == pytest.approx(1 / 4, rel=0.05)


@pytest.mark.parametrize("from_adapter", [False, True])
def test_without_lora_the_top_blocks_train_against_a_frozen_copy(tmp_path, gpt2, from_adapter):
    start = tiny.peft_adapter(tmp_path / "start", gpt2) if from_adapter else tiny.plain(gpt2)
    adapter = tmp_path / "start" if from_adapter else "null"
    config = kit.settings(gpt2, TOP, f"model.adapter={adapter}", lora=None)
    policy = kit.policy(config)
    kit.disturb(policy)
    samples = kit.draw(kit.sampler(config), policy)
    save_result(policy, tmp_path / "model")

    assert all(name.startswith("transformer.h.2.") for name in policy.trainable["policy"])
    trained = kit.plain_logprobs(tiny.plain(tmp_path / "model"), samples)
    kit.assert_close(policy(kit.tokens(samples)).logprobs, trained)
    kit.assert_close(kit.sampled_logprobs(samples), trained)
    kit.assert_close(
        policy(kit.tokens(samples), reference=True).logprobs, kit.plain_logprobs(start, samples)
    )


def test_a_separate_critic_starts_as_the_reward_model_and_spares_the_policy(tmp_path, gpt2):
    reward = tiny.peft_adapter(tmp_path, gpt2, task_type="SEQ_CLS")
    config = kit.settings(gpt2, "algorithm.critic=separate", f"algorithm.critic_init={tmp_path}")
    policy = kit.policy(config)
    values = policy(kit.tokens(SAMPLES[:1])).values
    kit.assert_close(values[-1], reward(input_ids=torch.tensor([[5, 6, 7, 8]])).logits[0, 0])
    values.sum().backward()
    assert all(tensor.grad is None for tensor in policy.trainable["policy"].values())
    assert all(tensor.grad is not None for tensor in policy.trainable["critic"].values())


def test_an_adapter_that_is_more_than_lora_is_refused(tmp_path, gpt2):
    tiny.peft_adapter(tmp_path, gpt2, use_dora=True)
    with pytest.raises(InputError, match="use_dora"):
        kit.policy(kit.settings(gpt2, f"model.adapter={tmp_path}"))


def test_an_adapter_of_another_model_is_refused(tmp_path, gpt2, t5):
    tiny.peft_adapter(tmp_path, gpt2)
    with pytest.raises(InputError, match="does not fit"):
        kit.policy(kit.settings(t5, f"model.adapter={tmp_path}"))


def test_pickled_weights_are_not_loaded(tmp_path, gpt2):
    hf.AutoConfig.from_pretrained(gpt2).save_pretrained(tmp_path)
    torch.save(tiny.plain(gpt2).state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        kit.policy(kit.settings(str(tmp_path)))
