"""Continuous batching over the paged KV cache."""

import random
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ray_rlhf.config.specs import SamplingParams
from ray_rlhf.core import notices
from ray_rlhf.core.errors import InputError
from ray_rlhf.rollout.engine import EngineSpec, SamplingEngine
from ray_rlhf.rollout.rows import Row
from ray_rlhf.rollout.uniforms import Uniforms
from tests import kit, tiny
from tests.cuda import simulated_cuda

TOP = "model.num_layers_unfrozen=1"


def pages_used(engine):
    """The most that were in use at once."""
    return engine.scheduler.allocator._untouched - 1


def engine_of(policy, rows=64, cache_tokens=4096, **options):
    criteria = kit.sampler(kit.settings(), policy).stop_criteria
    return SamplingEngine(policy, criteria, EngineSpec(rows, cache_tokens, 2048, **options))


def new_row(number, prompt, limit, *sampling_and_adapter):
    return Row(number, prompt, prompt, Uniforms(number), False, limit, *sampling_and_adapter)


def finish(engine, rows):
    for row in rows:
        engine.add_request(row)
    ended = []
    while engine.can_step:
        ended += engine.step()
    assert sorted(ended, key=rows.index) == rows
    return rows


@pytest.mark.parametrize("seed", range(6))
def test_any_schedule_gives_each_row_what_it_gets_alone(tmp_path, seed):
    rng, architecture = random.Random(seed), ["gpt2", "gemma3_text"][seed % 2]
    edit = partial(tiny.eager_to_end, push=3.0) if architecture == "gpt2" else None
    name = tiny.language_model(tmp_path, architecture, edit)
    sizes = f"rollout.chunk_size={rng.randint(2, 9)}", f"learner.micro_batch_tokens={seed * 20 + 1}"
    sizes += (f"rollout.kv_cache_tokens={[160, 240, 'auto'][seed // 2]}",)
    config, prompts = (
        kit.settings(name, TOP, "rollout.max_new_tokens=40"),
        kit.sharing_prompts(seed),
    )
    sampler = kit.sampler(kit.settings(name, TOP, "rollout.max_new_tokens=40", *sizes))
    samples = kit.draw(sampler, prompts=prompts)

    assert kit.response_ids(samples) == kit.response_ids(
        kit.draw(kit.sampler(config), None, prompts)
    )
    expected = kit.plain_logprobs(tiny.plain(name), samples)
    kit.assert_close(kit.sampled_logprobs(samples), expected)
    kit.assert_close(kit.policy(config)(kit.tokens(samples)).logprobs, expected)
    assert sampler.engine.scheduler.allocator.free == sampler.engine.cache.pages - 1
    assert all(one.response.trunk for one in samples)


def test_a_prefix_that_prompts_share_is_read_and_stored_once(gpt2):
    sampler, system, read = kit.sampler(kit.settings(gpt2, TOP)), list(range(10, 74)), []
    prompts = [[*system, own, own, own] for own in range(100, 104) for _ in range(4)]
    sampler.policy.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: read.append(args[0].numel())
    )
    samples = kit.draw(sampler, prompts=prompts)
    assert read[:2] == [64 + 4 * 2, 16]  # a prompt's last token is its first step's input
    assert pages_used(sampler.engine) == 64 // 16 + 4 + 16
    assert len({id(piece) for one in samples for piece in one.response.trunk.prompt}) == 2 + 3


def test_long_tailed_rows_are_refilled_and_need_only_a_quarter_of_the_worst_cache(tmp_path):
    name = tiny.language_model(tmp_path, "gpt2", partial(tiny.eager_to_end, push=-20.0), n_layer=1)
    policy, longest = kit.policy(kit.settings(name), learning=False), 400
    lengths = np.random.default_rng(0).lognormal(np.log(90), 0.9, 192).clip(1, longest).astype(int)

    def decoded(cache_tokens):
        """The engine cannot know a row's length, so only a stop ends it."""
        engine = engine_of(policy, 64, cache_tokens)
        engine.stop_criteria = StopAtLengths(lengths)
        rows = [new_row(n, [5 + n // 8] * 20, longest) for n in range(len(lengths))]
        return finish(engine, rows), engine.decode_steps

    worst = 64 * (20 + longest)
    (full, full_steps), (quarter, quarter_steps) = decoded(worst), decoded(worst // 4)
    assert [len(row.ids) for row in full] == lengths.tolist()
    assert full_steps <= lengths.sum() / 64 + lengths.max()
    assert [row.ids for row in quarter] == [row.ids for row in full]
    assert quarter_steps <= 1.3 * full_steps
    assert sum(row.preemptions for row in quarter) > sum(row.preemptions for row in full) == 0


class StopAtLengths(NamedTuple):
    lengths: list

    def append(self, row, token, logprob, kept):
        row.ids.append(token)
        row.logprobs.append(logprob)
        row.ended = len(row.ids) == self.lengths[row.index]


@pytest.mark.parametrize("device", [nullcontext, kit.long(simulated_cuda)])
def test_a_batch_of_four_adapters_gives_each_row_what_it_gets_alone(tmp_path, device):
    name, prompts = tiny.language_model(tmp_path, "llama"), kit.sharing_prompts(3)[::2]
    shapes = [(4, 3), (16, 1), (2, 2), (8, 3)]  # rank and depth
    params = [
        SamplingParams(0.0),
        SamplingParams(0.7, stop=("e", "th")),
        SamplingParams(1.0, top_k=5),
        SamplingParams(1.4, top_p=0.8, stop=("o",)),
        SamplingParams(1.0),
    ]
    with device():
        policies = []
        for seed, (rank, depth) in enumerate(shapes):
            own = f"lora.rank={rank}", f"model.num_layers_unfrozen={depth}", f"seed={seed}"
            policies.append(kit.policy(kit.settings(name, *own), learning=False))
            kit.disturb(policies[-1])
        rows = [
            new_row(number, prompts[number // 8], 24, params[number % 5], number % 4)
            for number in range(20)
        ]
        alone = [replace(row, adapter=0, ids=[], logprobs=[]) for row in rows]
        engine = engine_of(kit.policy(kit.settings(name), learning=False), adapters=4, rank=16)
        engine.capture_graphs()
        for slot, policy in enumerate(policies):
            engine.adapters.load(slot, policy.adapters["policy"])
            own_engine = engine_of(policy)
            for row in alone[slot::4]:
                finish(own_engine, [row])
        finish(engine, rows)
    assert engine.decode_steps == 24 and not notices.take()
    assert [row.ids for row in rows] == [row.ids for row in alone]
    for row, expected in zip(rows, alone, strict=True):
        kit.assert_close(torch.tensor(row.logprobs), expected.logprobs)
    assert rows[0].ids != rows[5].ids  # both are greedy, on one prompt
    assert any(row.ended and row.ids[-1] != tiny.END for row in rows)


def test_an_adapter_that_does_not_fit_or_is_not_finite_is_refused(gpt2):
    engine = engine_of(kit.policy(kit.settings(gpt2, TOP), learning=False), adapters=2)
    for override, message in ("lora.rank=5", "rank 5 on"), ("model.num_layers_unfrozen=2", "for 0"):
        other = kit.policy(kit.settings(gpt2, TOP, override), learning=False)
        with pytest.raises(InputError, match=message):
            engine.adapters.load(1, other.adapters["policy"])
    adapter = engine.policy.adapters["policy"]
    next(iter(adapter.values())).lora_B[0, 0] = torch.nan
    with pytest.raises(InputError, match="not finite"):
        engine.adapters.load(1, adapter)
    with pytest.raises(InputError, match="adapter 2"):
        engine.add_request(new_row(0, [5], 4, SamplingParams(), 2))


def test_requests_may_come_and_go_while_others_decode(gpt2):
    policy = kit.policy(kit.settings(gpt2), learning=False)
    engine, rows = engine_of(policy), [new_row(n, [7] * 40 + [n + 5], 12) for n in range(4)]
    for row in rows[:3]:
        engine.add_request(row)
        engine.step()
    engine.remove(rows[1])
    engine.add_request(rows[3])
    while engine.can_step:
        engine.step()
    alone = finish(engine_of(policy), [new_row(row.index, row.prompt, 12) for row in rows])
    alone[1].ids = alone[1].ids[:2]
    assert [row.ids for row in rows] == [row.ids for row in alone]
    assert engine.scheduler.allocator.free == engine.cache.pages - 1


def test_a_row_too_long_for_the_cache_is_refused_by_name(gpt2):
    sampler = kit.sampler(kit.settings(gpt2, "rollout.kv_cache_tokens=40"))
    assert len(kit.draw(sampler, prompts=[[5] * 32, [6] * 32])) == 2
    with pytest.raises(InputError, match=r"sample 1 may reach 41 .*kv_cache_tokens is 40"):
        kit.draw(sampler, prompts=[[5], [6] * 33])


def test_an_automatic_cache_holds_any_row(gpt2):
    config = kit.settings(gpt2, "rollout.chunk_size=1", "data.max_prompt_tokens=8")
    (sample,) = kit.draw(kit.sampler(config), prompts=[[6] * 300])
    kit.assert_close(kit.sampled_logprobs([sample]), kit.plain_logprobs(tiny.plain(gpt2), [sample]))


def attention_flops(query, key, *_, **__):
    return 4 * query.numel() * key[2]


@pytest.mark.parametrize(
    ("architecture", "changes"), [("gpt2", {}), ("mistral", {"sliding_window": 64})]
)
def test_one_long_prompt_among_short_ones_costs_what_they_cost_apart(
    tmp_path, monkeypatch, architecture, changes
):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", bool)  # its flops are not counted
    config = kit.settings(tiny.language_model(tmp_path, architecture, **changes))
    short, long = [[5, 6, 7, 8, 10 + n] for n in range(63)], [[9] * 900]

    flash = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention_flops}

    def cost(prompts):
        """Operations of sampling and of the learner's pass, and the pages of the KV cache."""
        sampler = kit.sampler(config)
        with FlopCounterMode(display=False, custom_mapping=flash) as counter, torch.no_grad():
            sampler.policy(kit.tokens(kit.draw(sampler, prompts=prompts)))
        return np.array([counter.get_total_flops(), pages_used(sampler.engine)])

    assert (cost(short + long) <= 1.1 * (cost(short) + cost(long))).all()


def test_under_longrope_a_row_is_as_when_alone(tmp_path):
    rope = dict(rope_type="longrope", short_factor=[1.0] * 4, long_factor=[2.0, 4.0, 8.0, 16.0])
    context = dict(original_max_position_embeddings=16, max_position_embeddings=64)
    name = tiny.language_model(tmp_path, "phi3", rope_parameters=rope, **context)
    config, prompts = kit.settings(name, TOP), [[5, 6, 7], list(range(5, 35)), list(range(5, 17))]
    samples = kit.draw(kit.sampler(config), prompts=prompts)
    for seed, one in enumerate(samples):
        (alone,) = kit.draw(kit.sampler(config), None, [one.prompt.ids], [seed])
        kit.assert_close(kit.sampled_logprobs([one]), kit.sampled_logprobs([alone]))
    expected = kit.plain_logprobs(tiny.plain(name), samples)
    kit.assert_close(kit.sampled_logprobs(samples[:2]), expected[:16])  # the third grows long
    kit.assert_close(kit.policy(config)(kit.tokens(samples)).logprobs, expected)


def test_on_a_device_rows_that_end_between_two_reads_lose_nothing(tmp_path):
    name = tiny.language_model(tmp_path, "gpt2", partial(tiny.eager_to_end, push=3.0))
    config = kit.settings(name, TOP, "rollout.max_new_tokens=30", "rollout.chunk_size=12")
    expected = kit.draw(kit.sampler(config), prompts=kit.sharing_prompts(1))
    with simulated_cuda():
        samples = kit.draw(kit.sampler(config), prompts=kit.sharing_prompts(1))
    assert kit.response_ids(samples) == kit.response_ids(expected)
    learnt = kit.policy(config)(kit.tokens(samples)).logprobs
    kit.assert_close(learnt, kit.sampled_logprobs(expected))
