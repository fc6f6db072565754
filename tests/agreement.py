"""Training a model for two steps, and comparing the sampler, the learner and plain PEFT."""

from contextlib import closing

import torch

from ray_rlhf.models.loading.base import merged_base
from ray_rlhf.models.loading.classes import placeholder_ids
from ray_rlhf.models.loading.pretrained import save_model
from ray_rlhf.models.loading.saving import save_result
from tests import kit, tiny

PROMPTS = [prompt for prompt in kit.PROMPT_IDS[:4] for _ in range(2)]


def check_training(name, folder, *overrides):
    """Raises unless GRPO moves the policy and all three agree. Returns the sampler."""
    config = kit.settings(
        name, "algorithm.name=grpo", "rollout.samples_per_prompt=2", "train.steps=2", *overrides
    )
    learner, sampler = kit.learner(config), kit.sampler(config)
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
        save_model(merged_base(config.model).model, name)
    with torch.no_grad():
        plain = _plain_logprobs(tiny.plain(name, folder), samples)
        reference = policy(kit.tokens(samples), reference=True, as_sampled=True).logprobs
        assert (plain - reference).abs().max() > 1e-3, "the adapter changes nothing"
        for role, found in (
            ("sampler", kit.sampled_logprobs(samples)),
            ("learner", policy(kit.tokens(samples), as_sampled=True).logprobs),
        ):
            gap = (found - plain).abs().max()
            assert gap <= 1e-4, f"the {role} differs from PEFT by {gap:.2g}"
    return sampler


def check_commands(name, folder):
    """Raises unless `plan`, `train` and `export` work, and the export equals PEFT's result."""
    folder.mkdir(exist_ok=True)
    settings = [
        kit.write_project(folder, name) / "tiny.yaml",
        "model.num_layers_unfrozen=1",
        "train.steps=1",
    ]
    settings += [f"output_dir={folder / 'run'}", "data.eval=null", "cluster.inline=true"]
    kit.command("train", *settings)
    kit.command("export", folder / "run", folder / "export", "--dtype", "float32")
    exported, adapted = tiny.plain(folder / "export"), tiny.plain(name, folder / "run/adapter")
    assert type(exported) is type(adapted.get_base_model())
    samples = [kit.sample([5, 6, 7], [8, 9, 10])]
    kit.assert_close(*(_plain_logprobs(model, samples) for model in (exported, adapted)))
    kit.command("plan", *settings)


@torch.no_grad()
def _plain_logprobs(model, samples):
    """Among the tokens that a policy may sample."""

    def ban(_, args, output):
        for token in placeholder_ids(model.config):
            output.logits[..., token : token + 1] = -torch.inf

    with (
        model.register_forward_pre_hook(_without_cache, with_kwargs=True),
        model.register_forward_hook(ban),
    ):
        return kit.plain_logprobs(model, samples)


def _without_cache(model, args, kwargs):
    """Some causal models cannot build a cache for themselves, although they run without one."""
    return args, kwargs | {"use_cache": model.config.is_encoder_decoder}
