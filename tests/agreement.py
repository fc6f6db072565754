"""Training a model for two steps, and comparing the sampler, the learner and plain PEFT."""

from contextlib import closing

import torch

from ray_rlhf.models.base import load_base
from ray_rlhf.models.loading import save_model
from ray_rlhf.models.saving import save_result
from ray_rlhf.rollout.sampler import NativeSampler
from ray_rlhf.training.learner import Learner
from tests import kit, tiny

PROMPTS = [prompt for prompt in kit.PROMPT_IDS[:4] for _ in range(2)]


def check_training(name, folder, *overrides):
    """Raises unless GRPO moves the policy and all three agree. Returns the sampler."""
    config = kit.settings(
        name, "algorithm.name=grpo", "rollout.samples_per_prompt=2", "train.steps=2", *overrides
    )
    learner, sampler = Learner(config), NativeSampler(config)
    policy = learner.policy
    with closing(learner.engine):
        for _ in range(2):
            samples = kit.draw(sampler, policy, PROMPTS)
            metrics = learner.learn(samples, [0.0, 1.0] * (len(PROMPTS) // 2))
            assert metrics["grad_norm"] > 0, "there is no gradient"
    samples = kit.draw(sampler, policy, PROMPTS)
    save_result(policy, folder)
    if config.model.quantization != "none":  # PEFT gets the base as it was rounded
        name = folder / "rounded"
        save_model(load_base(config.model.model_copy(update={"adapter": None})).merged(), name)
    with torch.no_grad():
        model = tiny.plain(name, folder)
        model.register_forward_pre_hook(_without_cache, with_kwargs=True)
        plain = kit.plain_logprobs(model, samples)
        reference = policy(kit.tokens(samples), reference=True).logprobs
        assert (plain - reference).abs().max() > 0.01, "the adapter changes nothing"
        for role, found in (
            ("sampler", kit.sampled_logprobs(samples)),
            ("learner", policy(kit.tokens(samples)).logprobs),
        ):
            gap = (found - plain).abs().max()
            assert gap <= 1e-4, f"the {role} differs from PEFT by {gap:.2g}"
    return sampler


def _without_cache(_, args, kwargs):
    return args, kwargs | {"use_cache": False}
