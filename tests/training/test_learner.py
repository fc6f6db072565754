import math
from functools import partial

import pytest
import safetensors.torch
import torch
import transformers as hf

from ray_rlhf import InputError, RunError
from ray_rlhf.models.loading.saving import save_result
from tests import kit, tiny

TOP = "model.num_layers_unfrozen=2"
GRPO = ("algorithm.name=grpo", "rollout.samples_per_prompt=2")
ONE_UPDATE = ("algorithm.epochs=1", "algorithm.minibatch_size=8")
PROMPTS = [kit.PROMPT_IDS[n] for n in (0, 0, 1, 1, 2, 2, 4, 4)]
SCORES = [0.0, 1.0, 0.3, 0.2, 1.0, 0.5, 0.0, 0.9]
UNEVEN = [kit.sample([5, 6], [7]), kit.sample([5, 6], range(10, 19))]


@pytest.fixture
def learner():
    built = []

    def build(*overrides, measures_kl=False, **sections):
        config = kit.settings(*overrides, **sections)
        built.append(kit.learner(config, measures_kl=measures_kl))
        built[-1].config = config  # for a sampler with the same settings
        return built[-1]

    yield build
    for one in built:
        one.engine.close()


def steps(learner, count):
    sampler = kit.sampler(learner.config)
    return [learner.learn(kit.draw(sampler, learner.policy, PROMPTS), SCORES) for _ in range(count)]


def weights(learner):
    tensors = safetensors.torch.load(learner.weights().payload)
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def test_the_first_minibatch_sees_the_samplers_logprobs(learner, gpt2):
    assert tiny.plain(gpt2).config.resid_pdrop == 0.1
    one = learner(gpt2, TOP, "rollout.temperature=0.6", "learner.micro_batch_tokens=30")
    kit.disturb(one.policy)
    samples = kit.draw(kit.sampler(one.config), one.policy, PROMPTS)
    loss, log_ratios = one.algorithm.loss, []

    def watched(outputs, targets):
        log_ratios.append((outputs.logprobs - targets.old_logprobs).abs().max().item())
        return loss(outputs, targets)

    one.algorithm.loss = watched
    assert one.learn(samples, SCORES)["policy/logprob_gap"] < 1e-5
    assert log_ratios[0] < 1e-4 < log_ratios[-1]


def test_the_learner_sees_the_ids_that_were_sampled(learner, gpt2):
    one, seen, tokenizer = learner(gpt2, *ONE_UPDATE), [], tiny.tokenizer()
    samples = kit.draw(kit.sampler(one.config), prompts=PROMPTS)
    samples[0] = kit.sample([5], tokenizer.convert_tokens_to_ids(list("the")), text="the")
    assert tokenizer.encode("the") != samples[0].response.ids
    one.policy.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: seen.extend(args[0].tolist())
    )
    one.learn(samples, SCORES)
    for sample in samples:
        for ids in sample.prompt.ids[1:], sample.response.ids[:-1]:  # a shared prefix is there once
            assert any(row[at : at + len(ids)] == ids for row in seen for at in range(len(row)))


@pytest.mark.parametrize("budget", [1, 1000])
def test_the_gradient_is_the_token_mean_however_it_is_batched(learner, gpt2, tmp_path, budget):
    plain_step = ("learner.zero_stage=0", "train.max_grad_norm=null", "algorithm.kl_coef=0")
    one = learner(gpt2, *GRPO, *plain_step, f"learner.micro_batch_tokens={budget}")
    save_result(one.policy, tmp_path)
    one.learn(UNEVEN, [0.0, 1.0])

    model = tiny.plain(gpt2, tmp_path).requires_grad_(True)
    advantages = torch.tensor([-1.0] + [1.0] * 9) * 0.5 / (0.5**0.5 + 1e-4)
    (-advantages * kit.plain_logprobs(model, UNEVEN)).mean().backward()
    for path, lora_weights in one.policy.adapters["policy"].items():
        gradient = one.engine.optimizer.state[lora_weights.lora_B]["exp_avg"] / (1 - 0.9)
        expected = model.base_model.model.get_submodule(path).lora_B.default.weight.grad
        kit.assert_close(gradient, expected, within=1e-5)


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "rloo"])
def test_zero_stage_and_micro_batches_change_nothing(learner, gpt2, algorithm):
    shared = (TOP, *GRPO, f"algorithm.name={algorithm}", "train.max_grad_norm=0.3")
    results = []
    for stage, budget in ((0, 1000), (1, 40), (2, 1)):
        batching = (f"learner.zero_stage={stage}", f"learner.micro_batch_tokens={budget}")
        one = learner(gpt2, *shared, *batching, "train.learning_rate=1e-3")
        results.append(([metrics["grad_norm"] for metrics in steps(one, 2)], weights(one)))
    assert min(results[0][0]) > 0.3
    for norms, tensors in results[1:]:
        assert norms == pytest.approx(results[0][0], rel=1e-3)
        kit.assert_close(tensors, results[0][1])


@pytest.mark.parametrize(
    "updates", [ONE_UPDATE, ("algorithm.epochs=2", "algorithm.minibatch_size=2")]
)
@pytest.mark.parametrize("algorithm", ["grpo", "rloo", "ppo"])
def test_without_a_kl_penalty_skipped_passes_change_nothing(learner, gpt2, algorithm, updates):
    """In the second step every group is tied, and Adam's momentum still moves the weights."""
    options = *GRPO, f"algorithm.name={algorithm}", *updates, "algorithm.kl_coef=0"
    one, whole = (learner(gpt2, TOP, *options, measures_kl=measures) for measures in (False, True))
    samples, passes = kit.draw(kit.sampler(one.config), prompts=PROMPTS), []
    one.policy.register_forward_pre_hook(
        lambda _, args, options: passes.append((args[0], options)), with_kwargs=True
    )
    for step, scores in enumerate([[0.0, 1.0, 0.1, 0.1, 1.0, 0.5, 0.3, None], [1.0] * 8]):
        found, expected = one.learn(samples, scores), whole.learn(samples, scores)
        assert math.isnan(found["kl/mean"]) and math.isfinite(expected["kl/mean"])
        for name in "loss", "grad_norm", "updates/applied":
            assert found[name] == pytest.approx(expected[name], abs=1e-4)
        kit.assert_close(weights(one), weights(whole), within=2e-4)
        if not step and updates == ONE_UPDATE and algorithm != "ppo":
            assert [len(rows) for rows, _ in passes] == [4]
    assert not any(options.get("reference") for _, options in passes)


def test_from_a_trained_adapter_kl_starts_at_zero_and_the_reference_stays(learner, gpt2, tmp_path):
    expected = kit.plain_logprobs(tiny.peft_adapter(tmp_path, gpt2), UNEVEN)
    one = learner(gpt2, TOP, f"model.adapter={tmp_path}")
    first, *_, last = steps(one, 3)
    assert first["kl/mean"] == 0 != last["kl/mean"]
    kit.assert_close(one.policy(kit.tokens(UNEVEN), reference=True).logprobs, expected)


@pytest.mark.parametrize("lora", [{}, None])
def test_with_tied_embeddings_the_reference_stays_an_untouched_model(learner, gpt2, lora):
    untouched = tiny.plain(gpt2)
    assert untouched.lm_head.weight is untouched.transformer.wte.weight
    one = learner(gpt2, *ONE_UPDATE, "train.weight_decay=0.1", lora=lora)
    steps(one, 5)
    ids = torch.tensor(PROMPTS[:1])
    assert (one.policy.model(ids).logits - untouched(ids).logits).abs().max() > 0.01
    one.policy.switch.active = ()
    kit.assert_close(one.policy.model(ids).logits, untouched(ids).logits, within=1e-5)


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "rloo"])
def test_a_model_that_always_ends_at_once(learner, tmp_path, algorithm):
    name = tiny.language_model(tmp_path, "gptj", partial(tiny.eager_to_end, push=100.0))
    one = learner(name, TOP, *GRPO, f"algorithm.name={algorithm}")
    samples = kit.draw(kit.sampler(one.config), prompts=PROMPTS)
    assert {(*s.response.ids, s.response.text) for s in samples} == {(tiny.END, "")}
    metrics = one.learn(samples, SCORES)
    assert metrics["updates/skipped"] == 0 and metrics["policy/logprob_gap"] < 1e-5


def test_unscored_and_masked_samples_are_left_out(learner, gpt2):
    cut_off = kit.sample([9], [8, 7], ended=False)
    alone, among = (learner(gpt2, *GRPO, "algorithm.mask_truncated=true") for _ in range(2))
    expected = alone.learn(UNEVEN, [0.0, 1.0])["grad_norm"]
    metrics = among.learn([*UNEVEN, UNEVEN[1], cut_off], [0.0, 1.0, None, 5.0])
    assert metrics["grad_norm"] == pytest.approx(expected)


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "rloo"])
def test_a_step_with_no_scores_makes_no_update(learner, gpt2, algorithm):
    one = learner(gpt2, *GRPO, f"algorithm.name={algorithm}")
    before = one.weights().payload
    assert one.learn(UNEVEN, [None, None])["updates/applied"] == 0
    assert one.weights().payload == before


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize("spoilt", ["loss", "gradient"])
def test_what_is_not_finite_never_reaches_the_weights(learner, gpt2, stage, spoilt):
    options = (*GRPO, f"learner.zero_stage={stage}", "algorithm.scale_advantages=false")
    one, clean = learner(gpt2, *options), learner(gpt2, *options)
    before = one.weights().payload
    if spoilt == "loss":
        metrics = one.learn(UNEVEN, [1e300, -1e300])
    else:
        with next(iter(one.policy.trainable["policy"].values())).register_hook(lambda g: g / 0):
            metrics = one.learn(UNEVEN, [0.0, 1.0])
    assert metrics["updates/skipped"] == 1 and one.weights().payload == before

    one.learn(UNEVEN, [0.0, 1.0]), clean.learn(UNEVEN, [0.0, 1.0])
    kit.assert_close(weights(one), weights(clean), within=1e-6)


def test_a_run_of_skipped_updates_ends_the_run(learner, gpt2):
    one = learner(gpt2, *GRPO, "algorithm.scale_advantages=false", "algorithm.epochs=10")
    with pytest.raises(RunError, match="10 updates in a row"):
        one.learn(UNEVEN, [1e300, -1e300])


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_the_policy_waits_while_the_critic_warms_up(learner, gpt2, critic):
    one = learner(gpt2, f"algorithm.critic={critic}", "algorithm.critic_warmup_steps=2")
    before = one.weights().payload
    first, second = steps(one, 2)
    assert one.weights().payload == before and second["loss/value"] < first["loss/value"]
    steps(one, 1)
    assert one.weights().payload != before


@pytest.mark.parametrize("measured_first", [False, True])
def test_under_top_p_the_gradient_is_the_sampled_distributions(
    learner, gpt2, tmp_path, measured_first
):
    plain_step = "learner.zero_stage=0", "train.max_grad_norm=null", "rollout.top_p=0.5"
    one = learner(gpt2, *GRPO, *plain_step)
    one.algorithm.needs_logprobs = measured_first
    save_result(one.policy, tmp_path)
    samples = kit.draw(kit.sampler(one.config), one.policy, PROMPTS[:2])
    metrics = one.learn(samples, [0.0, 1.0])
    assert metrics["policy/logprob_gap"] < 1e-5
    assert abs(metrics["kl/mean"]) < 1e-4 and metrics["loss/kl"] < 1e-8

    model, loss = tiny.plain(gpt2, tmp_path).requires_grad_(True), 0
    for sample, sign in zip(samples, (-1, 1), strict=True):
        ids, start = torch.tensor(sample.tokens.ids), len(sample.prompt.ids)
        logits = hf.TopPLogitsWarper(0.5)(None, model(ids[None]).logits[0, start - 1 : -1])
        logprobs = logits.log_softmax(1).gather(1, ids[start:, None])
        loss -= sign * 0.5 / (0.5**0.5 + 1e-4) * logprobs.sum()
    (loss / sum(sample.response.length for sample in samples)).backward()
    for path, lora_weights in one.policy.adapters["policy"].items():
        gradient = one.engine.optimizer.state[lora_weights.lora_B]["exp_avg"] / (1 - 0.9)
        expected = model.base_model.model.get_submodule(path).lora_B.default.weight.grad
        kit.assert_close(gradient, expected, within=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_samples_drawn_in_16_bits_get_importance_weights(learner, gpt2, dtype):
    one = learner(gpt2, *GRPO, f"model.dtype={dtype}")
    assert ("policy/importance" in steps(one, 1)[0]) == (dtype == "bfloat16")


def test_the_mean_importance_weight_leaves_out_rows_that_are_skipped(learner, gpt2):
    one = learner(gpt2, *GRPO, "algorithm.kl_coef=0", "algorithm.importance=truncate")
    metrics = one.learn(kit.draw(kit.sampler(one.config), one.policy, PROMPTS), [0.0] * 7 + [1.0])
    assert metrics["policy/importance"] == pytest.approx(1, abs=1e-4)


def test_a_step_may_have_its_own_group_size(learner, gpt2):
    grpo, samples = "algorithm.name=grpo", [*UNEVEN, *UNEVEN[::-1]] * 2
    usual, other = (learner(gpt2, grpo, f"rollout.samples_per_prompt={n}") for n in (2, 4))
    usual.learn(samples, SCORES), other.learn(samples, SCORES, group_size=2)
    assert torch.equal(weights(other), weights(usual))


@pytest.mark.parametrize(("count", "updates"), [(2, 2), (6, 4), (8, 4), (22, 4)])
def test_any_number_of_samples_makes_the_runs_number_of_minibatches(learner, gpt2, count, updates):
    one = learner(gpt2, "algorithm.epochs=1", "algorithm.minibatch_size=2")
    half = count // 2
    assert one.learn(UNEVEN * half, [0.0, 1.0] * half)["updates/applied"] == updates


def test_samples_of_weights_that_are_no_longer_kept_are_off_policy(learner, gpt2):
    own = gpt2, "algorithm.name=grpo", "rollout.samples_per_prompt=2"
    keeps, forgets = (learner(*own, f"rollout.max_staleness={lag}") for lag in (2, 0))
    samples, found = kit.draw(kit.sampler(keeps.config), prompts=PROMPTS), []
    for one in (keeps, forgets):
        found.append([one.learn(samples, SCORES, version=0) for _ in range(3)][-1])
    assert torch.equal(weights(forgets), weights(keeps))
    for name in ("policy/importance", "policy/stale_gap"):
        assert found[1][name] == found[0][name] != 1
    assert found[0]["policy/logprob_gap"] < 1e-5 and math.isnan(found[1]["policy/logprob_gap"])


def test_bad_input_is_refused_before_the_step_begins(learner, gpt2):
    online, offline = learner(gpt2), learner(gpt2, "algorithm.name=sft")
    for message, call in {
        "2 samples, but 3 scores": lambda: online.learn(UNEVEN, [0.0] * 3),
        "at least one sample": lambda: online.learn([], []),
        "whole groups of 4": lambda: online.learn(UNEVEN, [0.0, 1.0], group_size=4),
        "no weights of version 1": lambda: online.learn(UNEVEN, [0.0, 1.0], version=1),
        "are not kept": lambda: online.weights(1),
        "ppo learns from scored samples": lambda: online.learn_examples([]),
        "sft learns from examples": lambda: offline.learn(UNEVEN, [0.0, 1.0]),
    }.items():
        with pytest.raises(InputError, match=message):
            call()
    assert online.step == offline.step == 0
