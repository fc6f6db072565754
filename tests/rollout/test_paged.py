"""Continuous batching over the paged KV cache."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ray_rlhf import notices
from ray_rlhf.models.policy import Policy
from ray_rlhf.rollout import step_runner
from ray_rlhf.rollout.rows import Row
from ray_rlhf.rollout.sampler import NativeSampler
from tests import kit, tiny
from tests.cuda import simulated_cuda

TOP = "model.num_layers_unfrozen=1"


@pytest.mark.parametrize("seed", range(6))
def test_any_schedule_gives_each_row_what_it_gets_alone(tmp_path, seed):
    rng, architecture = random.Random(seed), ["gpt2", "gemma3_text"][seed % 2]
    edit = partial(tiny.eager_to_end, push=3.0) if architecture == "gpt2" else None
    name = tiny.language_model(tmp_path, architecture, edit)
    sizes = f"rollout.chunk_size={rng.randint(2, 9)}", f"learner.micro_batch_tokens={seed * 20 + 1}"
    config, prompts = (
        kit.settings(name, TOP, "rollout.max_new_tokens=40"),
        kit.sharing_prompts(seed),
    )
    sampler = NativeSampler(kit.settings(name, TOP, "rollout.max_new_tokens=40", *sizes))
    samples = kit.draw(sampler, prompts=prompts)

    assert kit.response_ids(samples) == kit.response_ids(
        kit.draw(NativeSampler(config), None, prompts)
    )
    expected = kit.plain_logprobs(tiny.plain(name), samples)
    kit.assert_close(kit.sampled_logprobs(samples), expected)
    kit.assert_close(Policy(config, learning=True)(kit.tokens(samples)).logprobs, expected)
    assert [pool.used for pool in sampler.paged.cache] == [0, 0, 0]


def test_a_prefix_that_prompts_share_is_read_and_stored_once(gpt2):
    sampler, system, read = NativeSampler(kit.settings(gpt2, TOP)), list(range(10, 74)), []
    prompts = [[*system, own, own, own] for own in range(100, 104) for _ in range(4)]
    assert sampler.paged
    sampler.policy.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: read.append(args[0].numel())
    )
    samples = kit.draw(sampler, prompts=prompts)
    assert read[:2] == [64 + 4 * 2, 16]  # a prompt's last token is its first step's input
    assert [pool.capacity for pool in sampler.paged.cache] == [16, 4, 2]
    assert len({id(piece) for one in samples for piece in one.response.trunk.prompt}) == 1 + 4


def test_rows_are_refilled_as_others_finish(tmp_path):
    name = tiny.language_model(tmp_path, "gpt2", partial(tiny.eager_to_end, push=-20.0), n_layer=1)
    lengths = np.random.default_rng(0).lognormal(np.log(20), 0.9, 512).clip(1, 200).astype(int)
    rows = [Row(n, [5, 6 + n // 8], [], np.full(200, 0.5), False, k) for n, k in enumerate(lengths)]
    with torch.no_grad():
        decoded = list(NativeSampler(kit.settings(name)).paged.decode(rows, 1.0, 64, 2048))
    assert [len(row.ids) for row in rows] == lengths.tolist()
    assert sum(steps for _, steps in decoded) <= lengths.sum() / 64 + lengths.max()


@pytest.mark.parametrize(
    ("architecture", "changes"), [("gpt2", {}), ("mistral", {"sliding_window": 64})]
)
def test_one_long_prompt_among_short_ones_costs_what_they_cost_apart(
    tmp_path, architecture, changes
):
    config = kit.settings(tiny.language_model(tmp_path, architecture, **changes))
    short, long = [[5, 6, 7, 8, 10 + n] for n in range(63)], [[9] * 900]

    def cost(prompts):
        """Operations of sampling and of the learner's pass, and the bytes of the KV cache."""
        sampler = NativeSampler(config)
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            sampler.policy(kit.tokens(kit.draw(sampler, prompts=prompts)))
        cache = sum(one.nbytes for pool in sampler.paged.cache for one in pool.keys)
        return np.array([counter.get_total_flops(), cache])

    assert (cost(short + long) <= 1.1 * (cost(short) + cost(long))).all()


def test_under_longrope_a_row_is_as_when_alone(tmp_path):
    rope = dict(rope_type="longrope", short_factor=[1.0] * 4, long_factor=[2.0, 4.0, 8.0, 16.0])
    context = dict(original_max_position_embeddings=16, max_position_embeddings=64)
    name = tiny.language_model(tmp_path, "phi3", rope_parameters=rope, **context)
    config, prompts = kit.settings(name, TOP), [[5, 6, 7], list(range(5, 35)), list(range(5, 17))]
    samples = kit.draw(NativeSampler(config), prompts=prompts)
    for seed, one in enumerate(samples):
        (alone,) = kit.draw(NativeSampler(config), None, [one.prompt.ids], [seed])
        kit.assert_close(kit.sampled_logprobs([one]), kit.sampled_logprobs([alone]))
    expected = kit.plain_logprobs(tiny.plain(name), samples)
    kit.assert_close(kit.sampled_logprobs(samples[:2]), expected[:16])  # the third grows long
    kit.assert_close(Policy(config, learning=True)(kit.tokens(samples)).logprobs, expected)


@pytest.fixture
def compiled_by(monkeypatch):
    """TokenizedData the back end of torch.compile, since the default one takes a minute."""
    torch.compiler.reset()
    yield lambda backend: monkeypatch.setattr(
        step_runner.torch, "compile", partial(torch.compile, backend=backend)
    )
    torch.compiler.reset()


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3_text"])
def test_the_step_is_one_graph_for_any_length_and_adapter(tmp_path, compiled_by, architecture):
    graphs = []
    compiled_by(lambda graph, _: graphs.append(graph) or graph.forward)
    layers = {"num_hidden_layers": 2}
    if architecture == "gemma3_text":
        layers["layer_types"] = ["sliding_attention", "full_attention"]
    name = tiny.language_model(tmp_path, architecture, **layers)
    config = kit.settings(name, TOP, "rollout.compile=true", "rollout.max_new_tokens=40")
    sampler, policy = NativeSampler(config), Policy(config, learning=True)
    for lengths in (3, 9, 4), (70, 2, 33, 12, 5):
        kit.disturb(policy)
        prompts = [list(range(10 + n, 10 + 2 * n)) for n in lengths for _ in range(2)]
        samples = kit.draw(sampler, policy, prompts)
        kit.assert_close(kit.sampled_logprobs(samples), policy(kit.tokens(samples)).logprobs)
    assert not notices.take() and len(graphs) == 1


def miscompiling(graph, _):
    return lambda *inputs: [
        one.flip(0) if torch.is_tensor(one) and one.is_floating_point() else one
        for one in graph(*inputs)
    ]


def without_a_compiler(graph, _):
    raise RuntimeError("No working C++ compiler found")


@pytest.mark.parametrize("backend", [miscompiling, without_a_compiler])
def test_a_faulty_compiler_costs_only_speed(tmp_path, compiled_by, backend):
    compiled_by(backend)
    name = tiny.language_model(tmp_path, "gpt2", num_hidden_layers=1)
    samples = kit.draw(NativeSampler(kit.settings(name, "rollout.compile=true")))
    (said,) = notices.take()
    assert "without torch.compile" in said
    assert ("differs" if backend is miscompiling else "C++ compiler") in said
    assert kit.response_ids(samples) == kit.response_ids(
        kit.draw(NativeSampler(kit.settings(name)))
    )


def test_on_a_device_rows_that_end_between_two_reads_lose_nothing(tmp_path):
    name = tiny.language_model(tmp_path, "gpt2", partial(tiny.eager_to_end, push=3.0))
    config = kit.settings(name, TOP, "rollout.max_new_tokens=30", "rollout.chunk_size=12")
    expected = kit.draw(NativeSampler(config), prompts=kit.sharing_prompts(1))
    with simulated_cuda():
        samples = kit.draw(NativeSampler(config), prompts=kit.sharing_prompts(1))
    assert kit.response_ids(samples) == kit.response_ids(expected)
    learnt = Policy(config, learning=True)(kit.tokens(samples)).logprobs
    kit.assert_close(learnt, kit.sampled_logprobs(expected))
