"""The online losses and their options, against formulas on plain transformers and PEFT."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from ray_rlhf.core import notices
from ray_rlhf.core.records import Scores
from ray_rlhf.driver.dynamic_sampling import with_useful_groups
from ray_rlhf.driver.rollouts import ScoredBatch
from ray_rlhf.models.loading.saving import save_result
from tests import kit, tiny

SAMPLES = [
    kit.sample([5, 6], [7]),
    kit.sample([5, 6], range(10, 17)),
    kit.sample([20, 21, 22], [30, 31, 32]),
    kit.sample([20, 21, 22], [40, 41]),
]
SCORES, ADVANTAGES, TEMPERATURE = [0.0, 1.0, 0.8, 0.2], [-0.5, 0.5, 0.3, -0.3], 0.8


def clipped(ratio, advantage, low, high):
    return -torch.min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def gated(ratio, advantage):
    tau = 1.0 if advantage > 0 else 1.5
    return -4 / tau * torch.sigmoid(tau * (ratio - 1)) * advantage


# One sample's loss for each token, from its ratios r, its advantage a and its log-probs p.
FORMULAS = {
    "clip": lambda r, a, p: clipped(r, a, 0.1, 0.2),
    "gspo": lambda r, a, p: clipped(r.prod() ** (1 / len(r)), a, 0.1, 0.2).expand(len(r)),
    "cispo": lambda r, a, p: -r.detach().clamp(max=1.1) * a * p,
    "sapo": lambda r, a, p: gated(r, a),
}
WEIGHTS = {
    "none": torch.ones_like,
    "truncate": lambda w: w.clamp(max=2),
    "mask": lambda w: w * ((w >= 0.5) & (w <= 2)),
}


@pytest.fixture
def learner(gpt2):
    built = []

    def build(*overrides, **algorithm):
        shared = {"name": "grpo", "scale_advantages": False}
        plain = "learner.zero_stage=0", "train.max_grad_norm=null", "rollout.samples_per_prompt=2"
        built.append(
            kit.learner(kit.settings(gpt2, *plain, *overrides, algorithm=shared | algorithm))
        )
        return built[-1]

    yield build
    for one in built:
        one.engine.close()


def distribution(model, sample):
    ids = torch.tensor([sample.prompt.ids + sample.response.ids])
    logits = model(input_ids=ids).logits[0, len(sample.prompt.ids) - 1 : -1] / TEMPERATURE
    return torch.distributions.Categorical(logits=logits)


def with_sampler_off_by(samples, logprobs):
    """The sampler's log-probs are off by up to 1, so that some weights lie outside (0.5, 2)."""
    torch.manual_seed(0)
    reported = [(one + 2 * torch.rand(len(one)) - 1).tolist() for one in logprobs]
    pairs = zip(samples, reported, strict=True)
    return [replace(one, response=replace(one.response, logprobs=own)) for one, own in pairs]


@pytest.mark.parametrize(
    ("loss", "aggregation", "importance", "kl_coef", "entropy_coef"),
    [
        ("clip", "token", "truncate", 0.3, 0),
        ("clip", "constant", "none", 0, 0.2),
        ("gspo", "sequence", "none", 0.3, 0),
        ("cispo", "token", "mask", 0, 0),
        ("sapo", "sequence", "truncate", 0.3, 0.2),
    ],
)
def test_an_off_policy_gradient_follows_the_formula_however_it_is_batched(
    learner, gpt2, tmp_path, loss, aggregation, importance, kl_coef, entropy_coef
):
    options = {"loss": loss, "aggregation": aggregation, "importance": importance, "epochs": 2}
    options |= {"kl_coef": kl_coef, "entropy_coef": entropy_coef, "clip": 0.1, "clip_high": 0.2}
    options |= {"cispo_cap": 1.1, "sapo_tau_negative": 1.5}
    base, gradients = tiny.plain(gpt2), []
    old = [kit.plain_logprobs(base, [one], TEMPERATURE).detach() for one in SAMPLES]
    samples = with_sampler_off_by(SAMPLES, old)
    for budget in (1, 1000):
        batching = f"learner.micro_batch_tokens={budget}", "train.learning_rate=1e-3"
        one = learner(*batching, f"rollout.temperature={TEMPERATURE}", **options)
        gradients.append(last_gradient(one, samples, tmp_path))

    model, losses, entropies, ratios = tiny.plain(gpt2, tmp_path).requires_grad_(True), [], [], []
    for sample, advantage, before in zip(samples, ADVANTAGES, old, strict=True):
        policy = distribution(model, sample)
        now = policy.log_prob(torch.tensor(sample.response.ids))
        weights = WEIGHTS[importance]((before - torch.tensor(sample.response.logprobs)).exp())
        ratios.append(ratio := (now - before).exp())
        kl = 1 / ratio + ratio.log() - 1  # the reference is the old policy here
        losses.append(weights * (FORMULAS[loss](ratio, advantage, now) + kl_coef * kl))
        entropies.append(weights * policy.entropy())
    total = {
        "token": torch.cat(losses).mean(),
        "sequence": sum(one.mean() for one in losses) / 4,
        "constant": torch.cat(losses).sum() / (4 * 8),
    }[aggregation]
    (total - entropy_coef * torch.cat(entropies).mean()).backward()
    assert torch.cat(ratios).min() < 0.9 and torch.cat(ratios).max() > 1.15
    for gradient in gradients:
        for path, found in gradient.items():
            expected = model.base_model.model.get_submodule(path).lora_B.default.weight.grad
            kit.assert_close(found, expected, within=1e-4 * expected.abs().max().item() + 1e-5)


def last_gradient(learner, samples, folder):
    """Of the step's last update. The weights at which it was taken go into the folder."""
    step, found = learner.engine.step, {}

    def watched(*arguments, **options):
        save_result(learner.policy, folder)
        adapter = learner.policy.adapters["policy"]
        found.update({path: weights.lora_B.grad.clone() for path, weights in adapter.items()})
        return step(*arguments, **options)

    learner.engine.step = watched
    learner.learn(samples, SCORES)
    return found


def test_a_stale_samples_weight_applies_to_its_kl_term_too(learner):
    """Equal rewards leave only the KL term, and the sampler's log-probs make every weight 2."""
    samples = [replace(x, response=replace(x.response, logprobs=[-99.0] * 2)) for x in SAMPLES[3:]]
    norms = []
    for version in (None, 0):
        one = learner("rollout.max_staleness=1", kl_coef=1.0)
        one.learn(SAMPLES, SCORES)
        norms.append(one.learn(samples * 2, [1.0, 1.0], version)["grad_norm"])
    assert norms[1] == pytest.approx(2 * norms[0], rel=1e-4) and norms[0] > 0


def test_49_samples_in_minibatches_of_16_are_split_evenly(learner):
    one = learner("train.batch_size=64", minibatch_size=16, kl_coef=0.1)
    seen, loss = [], one.algorithm.loss
    one.algorithm.loss = lambda *given: seen.append(len(given[1].lengths)) or loss(*given)
    one.learn(SAMPLES * 16, [*range(49), *[None] * 15])
    assert seen == [13, 12, 12, 12]


def test_entropy_is_computed_only_when_asked_for(learner):
    assert "policy/exact_entropy" not in learner().learn(SAMPLES, SCORES)
    bonus = learner(entropy_coef=0.1, kl_coef=0)
    entropies = [bonus.learn(SAMPLES, [1.0] * 4)["policy/exact_entropy"] for _ in range(3)]
    assert all(a < b < math.log(tiny.VOCABULARY) for a, b in pairwise(entropies))


def test_adams_settings_reach_the_optimiser(learner):
    one = learner("train.adam_beta1=0.5", "train.adam_beta2=0.75", "train.adam_epsilon=1e3")
    one.learn(SAMPLES, SCORES)
    tensor = next(iter(one.policy.adapters["policy"].values())).lora_B
    moments = one.engine.optimizer.state[tensor]
    gradient = moments["exp_avg"] / 0.5
    torch.testing.assert_close(moments["exp_avg_sq"], 0.25 * gradient**2)
    kit.assert_close(tensor * 1e5, -0.01 * gradient / (gradient.abs() + 1e3) * 1e5, within=1e-5)


def scored(*rewards):
    """Each sample is named by its reward."""
    timings = dict.fromkeys(("time/rollout", "time/reward", "rollout/decode_steps"), 1.0)
    timings |= {"rollout/preempted": 0, "rollout/fast_path": 1}
    scores = Scores(list(rewards), {}, {}, failures=[None] * len(rewards))
    return ScoredBatch(list(rewards), scores, 0, timings)


def test_dynamic_sampling_replaces_only_the_tied_groups():
    rounds = iter([scored(3, 3, 5, None, 6, 7), scored(8, 9, 10, 11, 1, 1)])
    first = scored(0.1 + 0.2, 0.3, 0.1, 0.1, None, None)
    batch, metrics = with_useful_groups(first, 2, 3, lambda number, prompts: next(rounds))
    assert batch.samples == batch.scores.total == [0.1 + 0.2, 0.3, 6, 7, 8, 9]
    assert metrics == {"dynamic/prompts": 9, "dynamic/filled": 1} and not notices.take()


def test_dynamic_sampling_that_finds_nothing_says_so_and_ends(project):
    (project / "mine.py").write_text("def vowels(responses):\n    return [0.1] * len(responses)\n")
    options = "algorithm.dynamic_sampling=true", "cluster.inline=true", "train.steps=2"
    printed = " ".join(kit.command("train", "tiny.yaml", *options).stdout.split())
    assert printed.count("no group with different rewards among 16 prompts") == 1
    last = kit.json_lines(project / "runs/tiny/metrics.jsonl")[-1]
    assert (last["step"], last["dynamic/filled"], last["updates/applied"]) == (2, 0, 0)
