"""`auto` and `plan` at Qwen2.5-7B's shapes, against the bytes that the meta device holds."""

import re

import pytest
import torch
import transformers as hf

import ray_rlhf
from ray_rlhf.cluster.sizing import fit_to_hardware
from ray_rlhf.commands.doctor.speed import SHAPES
from ray_rlhf.data.split import split_rows
from ray_rlhf.hardware import Hardware
from ray_rlhf.models.policy import Policy
from ray_rlhf.rollout import paged_decoder, step_runner
from ray_rlhf.rollout.sampler import NativeSampler
from ray_rlhf.training.memory import Estimator
from ray_rlhf.training.model_runner import ModelRunner
from ray_rlhf.training.plan import make_plan
from tests import kit, tiny
from tests.cuda import simulated_cuda

CONTEXT_GIB = 0.5  # what CUDA itself takes in each process; the meta device has none
# 32 groups of 8 to a step, and 256 prompts held out. Every prompt has 1,024 tokens.
LARGE = [
    "model={name: 7B}",
    "data={train: long.jsonl, eval: long.jsonl, max_prompt_tokens: 1024}",
    "rollout={max_new_tokens: 256}",
    "train.batch_size=256",
    "eval.max_rows=256",
    "learner.zero_stage=0",
]


@pytest.fixture
def large(project, monkeypatch):
    def skeleton(name, config, dtype, **_):
        with torch.device("meta"):
            model = hf.AutoModelForCausalLM.from_config(config, dtype=dtype)
        return model, {"missing_keys": [], "mismatched_keys": []}

    def prefill(backbone, cache, segments, record, real=paged_decoder.prefill, seen=set()):  # noqa: B006
        """A pass like an earlier one, beside a cache of the same size, holds no more."""
        key = id(backbone), *(len(one.ids) for one in segments), *(pool.capacity for pool in cache)
        return {} if key in seen else seen.add(key) or real(backbone, cache, segments, record)

    hf.Qwen2Config(**SHAPES["7B"], eos_token_id=tiny.END).save_pretrained("7B")
    tiny.tokenizer().save_pretrained("7B")
    prompts = [{"prompt": f"{number:03}" + "#" * 1021} for number in range(256)]
    kit.write_lines(project / "long.jsonl", prompts)
    monkeypatch.setattr(hf.AutoModelForCausalLM, "from_pretrained", skeleton)
    monkeypatch.setattr(paged_decoder, "prefill", prefill)
    monkeypatch.setattr(step_runner, "_CHECKED_TOKENS", 1)  # the later checks hold no more


def counted(plan):
    """The peak GiB of each role, through a step's samples, an evaluation, and two updates."""
    config, peaks = plan.config, {}
    groups = [prompt.ids for prompt in plan.data.train.take(range(32)) for _ in range(8)]
    with simulated_cuda(meta=True) as device:
        sampler = NativeSampler(config)
        for prompts in groups, [prompt.ids for prompt in plan.data.held_out.prompts]:
            assert sum(
                len(one.responses) for one in sampler.generate(kit.request(sampler, prompts))
            )
        peaks["rollout"] = device.peak / 2**30 + CONTEXT_GIB
    with simulated_cuda(meta=True) as device:
        policy = Policy(config, learning=True)
        optimizer = torch.optim.AdamW(policy.trained())
        samples = [kit.sample(ids, [1] * 256) for ids in groups]
        for rows, _ in ModelRunner(policy, policy).sample_batches(range(256), samples)[:2]:
            policy([samples[row].tokens for row in rows]).logprobs.sum().backward()
            optimizer.step()
        peaks["learner"] = device.peak / 2**30 + CONTEXT_GIB
    return peaks


@pytest.mark.parametrize(("gb", "quantization"), [(24, "nf4"), (80, "none")])
def test_auto_fits_one_gpu_and_the_estimates_are_near(project, large, gb, quantization):
    gib = gb * 1e9 / 2**30
    config = ray_rlhf.load_config("tiny.yaml", [*LARGE, f"model.quantization={quantization}"])
    plan = make_plan(config, split_rows(config), project / "tokens")
    plan = fit_to_hardware(plan, Hardware(True, True, 1, gib), gpus=1)
    estimated, peaks = Estimator(plan)(plan.config), counted(plan)
    assert sum(peaks.values()) < gib
    for role, peak in peaks.items():
        assert estimated[role] == pytest.approx(peak, rel=0.25)


def test_plan_shows_what_auto_becomes_and_keeps_what_was_given(large):
    def planned(memory, *overrides):
        given = "tiny.yaml", *LARGE, *overrides, "--gpus=1", f"--memory={memory}"
        return kit.command("plan", *given).stdout

    assert "chunk_size=256" in planned(140) and "activations=keep" in planned(140)
    small = planned(24, "model.quantization=nf4", "learner.micro_batch_tokens=2000")
    assert int(re.search(r"chunk_size=(\d+)", small)[1]) < 256 and "micro_batch" not in small
    assert "of a GPU that has 24.0" in planned(24) and "add rollout.workers=0" in planned(24)
