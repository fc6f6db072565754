from functools import partial

import pytest
import torch

from tests import kit, tiny

TOP = "model.num_layers_unfrozen=1"


def test_the_checkpoints_generation_config_changes_nothing(tmp_path, gpt2):
    def opinionated(model):
        model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=5.0)

    other = tiny.language_model(tmp_path, "gpt2", opinionated)
    assert "repetition_penalty" in (tmp_path / "generation_config.json").read_text()
    first, second = (kit.draw(kit.sampler(kit.settings(name))) for name in (gpt2, other))
    assert kit.response_ids(first) == kit.response_ids(second)


@pytest.mark.parametrize("model", ["gpt2", "t5"])
def test_a_sample_depends_on_its_seed_and_not_on_its_batch(request, model):
    sampler = kit.sampler(kit.settings(request.getfixturevalue(model)))
    together = kit.response_ids(kit.draw(sampler))
    alone = [kit.draw(sampler, None, [ids], [seed])[0] for seed, ids in enumerate(kit.PROMPT_IDS)]
    assert together == kit.response_ids(alone)
    assert kit.PROMPT_IDS[2] == kit.PROMPT_IDS[3] and together[2] != together[3]


@pytest.mark.parametrize("model", ["gpt2", "t5"])
def test_greedy_decoding_equals_generate(request, model):
    name = request.getfixturevalue(model)
    plain = tiny.plain(name)
    for one in kit.draw(kit.sampler(kit.settings(name)), temperature=0):
        whole = plain.generate(torch.tensor([one.prompt.ids]), max_new_tokens=8, do_sample=False)
        assert one.response.ids == whole[0, 1 if model == "t5" else len(one.prompt.ids) :].tolist()


@pytest.mark.parametrize("architecture", ["gptj", "gpt2"])  # with its own cache, and with ours
def test_rows_that_end_at_different_times_stay_aligned(tmp_path, architecture):
    name = tiny.language_model(tmp_path, architecture, partial(tiny.eager_to_end, push=5.0))
    config = kit.settings(name, TOP)
    samples = kit.draw(kit.sampler(config), prompts=kit.PROMPT_IDS * 6)
    assert len({len(ids) for ids in kit.response_ids(samples)}) > 4
    for one in samples:
        assert tiny.END not in one.response.ids[:-1]
        assert one.response.ended == (one.response.ids[-1] == tiny.END)
    expected = kit.plain_logprobs(tiny.plain(name), samples)
    kit.assert_close(kit.sampled_logprobs(samples), expected)
    kit.assert_close(kit.policy(config)(kit.tokens(samples)).logprobs, expected)


def test_a_stop_string_that_spans_tokens(gpt2):
    free = kit.draw(kit.sampler(kit.settings(gpt2)), prompts=kit.PROMPT_IDS * 8)
    decode = tiny.tokenizer().decode
    row = next(n for n, one in enumerate(free) if decode(one.response.ids[:4]).isascii())
    ids = free[row].response.ids
    stop = decode(ids[2:3])[-1] + decode(ids[3:4])[0]
    config = kit.settings(gpt2, TOP, rollout={"max_new_tokens": 8, "stop": [stop]})

    samples = kit.draw(kit.sampler(config), prompts=kit.PROMPT_IDS * 8)
    stopped = samples[row].response
    assert (stopped.ids, stopped.ended, stopped.text) == (ids[:4], True, decode(ids[:3])[:-1])
    kit.assert_close(
        kit.policy(config)(kit.tokens(samples)).logprobs, kit.sampled_logprobs(samples)
    )


def test_trunk_outputs_stay_within_their_budget(gpt2):
    sampler = kit.sampler(kit.settings(gpt2, TOP))
    samples = kit.draw(sampler, cache_bytes=4000)
    recorded = [one.response.trunk for one in samples if one.response.trunk]
    pieces = {piece for trunk in recorded for piece in (*trunk.prompt, trunk.response)}
    assert 0 < len(recorded) < len(samples)
    assert sum(piece.untyped_storage().nbytes() for piece in pieces) <= 4000
    kit.assert_close(sampler.policy(kit.tokens(samples)).logprobs, kit.sampled_logprobs(samples))


def test_an_unfinished_row_holds_only_its_own_trunk_output(gpt2, monkeypatch):
    sampler, pieces = kit.sampler(kit.settings(gpt2, TOP)), []
    respond = sampler._response
    monkeypatch.setattr(
        sampler,
        "_response",
        lambda row, sent: pieces.extend(row.response_trunk) or respond(row, sent),
    )
    kit.draw(sampler, cache_bytes=4000)
    assert pieces and all(piece.untyped_storage().nbytes() == piece.nbytes for piece in pieces)


def test_a_hundred_syncs_in_bfloat16_leave_the_base_as_it_was(gpt2):
    config = kit.settings(gpt2, "model.dtype=bfloat16", "rollout.max_new_tokens=1")
    sampler, policy = kit.sampler(config), kit.policy(config)
    before = sampler.policy(kit.tokens(kit.draw(sampler)[:1]), reference=True).logprobs
    first = kit.draw(sampler)[:1]
    for _ in range(100):
        kit.disturb(policy)
        kit.draw(sampler, policy)

    assert sampler.policy.export_weights() == policy.export_weights()
    assert torch.equal(sampler.policy(kit.tokens(first), reference=True).logprobs, before)
    held = {n.replace(".base.", "."): t for n, t in sampler.policy.model.state_dict().items()}
    for name, tensor in tiny.plain(gpt2).bfloat16().state_dict().items():
        assert torch.equal(held[name], tensor)
