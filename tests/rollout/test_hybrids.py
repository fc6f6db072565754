"""Models with recurrent layers, in the engine and in packed batches."""

import random
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from transformers.integrations import use_kernel_func_from_hub_with_fallback

from ray_rlhf.core import notices
from ray_rlhf.core.records import Tokens
from ray_rlhf.models.recurrent.mixers import state_bytes
from ray_rlhf.rollout.states import slots_for
from tests import kit, tiny
from tests.agreement import check_training
from tests.cuda import simulated_cuda
from tests.rollout.test_engine import engine_of, finish, new_row
from tests.shrinking import shrunk_model

HYBRIDS = ["qwen3_5", "qwen3_next", "nemotron_h", "falcon_h1", "lfm2"]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrids")

    def build(architecture):
        own = folder / architecture
        return str(own) if own.exists() else shrunk_model(own, architecture)

    return build


def trained(policy):
    return list(policy.trainable["policy"].values())


def plain_logprobs(model, sequences):
    found = []
    for one in sequences:
        ids = torch.tensor([one.ids])
        logprobs = model(input_ids=ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])
        found += [logprobs[start - 1 : end - 1, 0] for start, end in one.spans]
    return torch.cat(found)


@pytest.mark.parametrize("architecture", [*HYBRIDS, "kimi_linear", "jamba"])
def test_a_hybrid_takes_the_fast_paths_and_agrees_with_peft(hybrid, tmp_path, architecture):
    sampler = check_training(hybrid(architecture), tmp_path)
    assert sampler.backbone.mixers and not sampler.backbone.fallbacks.keys() - {"plain head"}

    plain, prompts = tiny.plain(hybrid(architecture), tmp_path), kit.sharing_prompts(0)
    samples = kit.draw(sampler, prompts=prompts)
    assert all(one.response.fast_path for one in samples)
    with torch.no_grad():
        expected = kit.plain_logprobs(plain, samples)
        kit.assert_close(kit.sampled_logprobs(samples), expected)
        kit.assert_close(sampler.policy(kit.tokens(samples)).logprobs, expected)


@pytest.mark.parametrize("seed", range(4))
def test_any_schedule_gives_each_row_what_it_gets_alone(hybrid, seed):
    rng = random.Random(seed)
    policy = kit.policy(kit.settings(hybrid(["qwen3_5", "lfm2"][seed % 2])), learning=False)
    prompts = [[7], *kit.sharing_prompts(seed), [7]]
    if seed > 1:
        rng.shuffle(prompts)
    rows = [new_row(n, prompt, rng.randint(1, 24)) for n, prompt in enumerate(prompts)]
    expected = finish(engine_of(policy), [replace(row, ids=[], logprobs=[]) for row in rows])
    engine = engine_of(policy, rows=rng.randint(2, 6), cache_tokens=[160, 4096][seed // 2])
    engine.spec = replace(engine.spec, prefill_tokens=rng.randint(9, 50))
    finish(engine, rows)

    for row, alone in zip(rows, expected, strict=True):
        assert row.ids == alone.ids
        kit.assert_close(torch.tensor(row.logprobs), alone.logprobs)
    assert len(engine.scheduler.allocator._free_states) == slots_for(engine.spec.rows) - 1


def test_a_groups_prompt_is_computed_once_and_no_matrix_sees_padding(hybrid):
    sampler, read = kit.sampler(kit.settings(hybrid("qwen3_5"))), []
    mixer = sampler.backbone.mixers[0].module
    for layer in mixer.in_proj_qkv, mixer.out_proj:
        layer.register_forward_pre_hook(lambda _, args: read.append(args[0].shape[:-1].numel()))
    prompts = [list(range(start, start + 40)) for start in (10, 20) for _ in range(4)]
    kit.draw(sampler, prompts=prompts)
    assert read[:4] == [2 * 39, 2 * 39, 8, 8]

    read.clear()
    samples = [kit.sample(prompt, [99] * (n + 2)) for n, prompt in enumerate(prompts)]
    sampler.policy(kit.tokens(samples))
    assert read == [2 * 40 + sum(range(1, 9))] * 2


@pytest.mark.parametrize(
    ("architecture", "activations"), [("qwen3_5", "keep"), ("falcon_h1", "recompute")]
)
def test_the_gradient_flows_through_a_shared_prompts_state(hybrid, architecture, activations):
    policy = kit.policy(kit.settings(hybrid(architecture), f"learner.activations={activations}"))
    kit.disturb(policy)
    rng = random.Random(0)
    sequences = [
        kit.sample(prompt, rng.choices(range(5, 99), k=rng.choice([1, 2, 5, 70, 140]))).tokens
        for prompt in kit.sharing_prompts(1)[:8]
    ]

    def gradient(batches):
        total = sum(policy(batch).logprobs.sum() for batch in batches)
        return torch.cat([one.flatten() for one in torch.autograd.grad(total, trained(policy))])

    together, apart = gradient([sequences]), gradient([[one] for one in sequences])
    assert (together - apart).norm() <= 1e-4 * apart.norm()


@pytest.mark.parametrize(
    ("architecture", "device"),
    [*((one, nullcontext) for one in [*HYBRIDS, "jamba"]), ("qwen3_5", simulated_cuda)],
)
def test_an_episodes_state_carries_over_to_its_next_turn(hybrid, architecture, device):
    """On a GPU the turns end between two syncs, and a CUDA graph holds the compiled blocks."""
    name, read = hybrid(architecture), []
    rows = [replace(new_row(n, [5, 6, 7, 8 + n // 2], 0), multi_turn=True) for n in range(4)]
    spans = {row: [] for row in rows}
    notices.take()
    with device() as cuda:
        policy = kit.policy(kit.settings(name), learning=False)
        engine = engine_of(policy, rows=4, compile=bool(cuda))
        assert engine.capture_graphs() == bool(cuda)
        embeddings = policy.model.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda _, args: read.append(args[0].numel()))
        for observation in [], [40, 41, 42], [43]:
            for row in rows:
                row.begin_turn(observation, 2 + 4 * row.index)
            for row in finish(engine, rows):
                spans[row].append((4 + row.turn_start, 4 + len(row.ids)))
        sequences = [Tokens(row.prompt + row.ids, spans[row]) for row in rows]
        with torch.no_grad():
            learned = policy(sequences).logprobs.cpu()
    with torch.no_grad():
        expected = plain_logprobs(tiny.plain(name), sequences)
    kit.assert_close(torch.tensor([one for row in rows for one in row.logprobs]), expected)
    kit.assert_close(learned, expected)
    if cuda:
        assert cuda.replays and cuda.compilations and not notices.take()
    else:  # each token is read once, and a prompt once for both its rows
        assert sum(read[:-1]) == 2 * 3 + sum(len(row.ids) for row in rows)


def test_an_unplanned_sampler_has_only_the_rows_whose_states_fit(hybrid):
    config = kit.settings(hybrid("qwen3_5"), "rollout.chunk_size=256")
    with simulated_cuda(claims_gib=2**-8):
        sampler = kit.sampler(config)
    states = sampler.engine.states.slots * state_bytes(sampler.backbone.mixers)
    assert 0.1 * 2**22 < states < 0.2 * 2**22


@pytest.mark.parametrize("error", [0.0, 0.5])
def test_a_fused_kernel_is_used_only_if_it_agrees_with_torch(hybrid, monkeypatch, error):
    """A package stands in for flash-linear-attention. Only its gradient can be wrong."""
    modeling, calls = sys.modules[tiny.hf.Qwen3_5Model.__module__], []
    usual = modeling.torch_chunk_gated_delta_rule

    def plain(*args, **kwargs):
        return usual(*args, **kwargs)

    def scan(
        query, key, value, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel
    ):
        calls.append(value.requires_grad)
        value = value + error * (value - value.detach())
        options = dict(initial_state=initial_state, output_final_state=output_final_state)
        options["use_qk_l2norm_in_kernel"] = use_qk_l2norm_in_kernel
        return plain(query, key, value, g, beta, **options)

    def gradient():
        policy = kit.policy(kit.settings(hybrid("qwen3_5")))
        for _ in range(2):
            calls.clear()
            total = policy([kit.sample(range(5, 30), [7, 8]).tokens]).logprobs.sum()
        return torch.cat([one.flatten() for one in torch.autograd.grad(total, trained(policy))])

    expected = gradient()
    monkeypatch.setitem(sys.modules, "kernels_of_a_test", type("Package", (), {"scan": scan}))
    fused = use_kernel_func_from_hub_with_fallback("scan", "kernels_of_a_test")(plain)
    monkeypatch.setattr(modeling, "torch_chunk_gated_delta_rule", fused)
    notices.take()
    kit.assert_close(gradient(), expected)
    posted = notices.take()
    assert bool(calls) == (not error)
    assert ["fused torch_chunk_gated_delta_rule" in one for one in posted] == [True] * bool(error)
