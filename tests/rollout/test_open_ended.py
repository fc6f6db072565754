"""`rollout.max_new_tokens: auto`: each response gets its own room, and short ones cost no more."""

from functools import partial

import numpy as np
import pytest

import ray_rlhf
from ray_rlhf.config.limits import Limits
from ray_rlhf.config.to_specs import length_spec
from ray_rlhf.core import notices
from ray_rlhf.rollout.uniforms import Uniforms
from tests import kit, meta, tiny
from tests.cuda import simulated_cuda

TOP, AUTO = "model.num_layers_unfrozen=1", "rollout.max_new_tokens=auto"
FIXED = "rollout.max_new_tokens=256"


def model(folder, architecture, push, context, **changes):
    edit = partial(tiny.eager_to_end, push=push)
    return tiny.language_model(
        folder, architecture, edit, max_position_embeddings=context, **changes
    )


@pytest.mark.parametrize(
    ("context", "seq2seq", "prompt", "room"),
    [
        (131072, False, 50, 4096),
        (1024, False, 900, 124),
        (None, False, 9000, 4096),
        (512, True, 512, 512),
        (None, True, 9000, 4096),
    ],
)
def test_a_response_has_what_its_prompt_leaves(context, seq2seq, prompt, room):
    limits = Limits.of(length_spec(kit.settings("none", AUTO)), context, seq2seq)
    assert limits.prompt >= prompt and limits.room(prompt) == room


def test_an_episodes_limit_follows_its_prompt():
    config = kit.settings(env={"tools": ["python"], "max_turns": 2})
    limits = Limits.of(length_spec(config), 8192)
    turns = 2 * (8 + 512)
    assert [limits.longest(n) for n in (10, 5000, 8000)] == [1024 + turns, 5000 + turns, 8192]


def test_random_numbers_follow_from_the_seed_whatever_is_read_first():
    expected, uniforms = np.random.default_rng((3, 1)).random(5000), Uniforms((3, 1))
    assert uniforms[0] == expected[0] and len(uniforms.drawn) <= 256
    assert (uniforms[np.arange(250, 262)] == expected[250:262]).all()
    assert uniforms.after(4000)[999] == expected[4999] and uniforms[5] == expected[5]


@pytest.mark.parametrize("architecture", ["gpt2", "gptj"], ids=["paged", "padded"])
def test_a_long_prompt_takes_nothing_from_the_others_responses(tmp_path, architecture):
    name = model(tmp_path, architecture, -30.0, context=48)
    config, prompts = kit.settings(name, TOP, AUTO), [[5, 6], [7] * 47, [8] * 30, [5, 6]]
    samples = kit.draw(kit.sampler(config), prompts=prompts)
    assert [len(ids) for ids in kit.response_ids(samples)] == [46, 1, 18, 46]
    expected = kit.plain_logprobs(tiny.plain(name), samples)
    kit.assert_close(kit.sampled_logprobs(samples), expected)
    kit.assert_close(kit.policy(config)(kit.tokens(samples)).logprobs, expected)


@pytest.mark.parametrize("architecture", ["gpt2", "gptj"], ids=["paged", "padded"])
def test_a_requests_own_limit_replaces_the_runs_within_the_context(tmp_path, architecture):
    name = model(tmp_path, architecture, -30.0, context=48)
    config = kit.settings(name, TOP, "data.max_prompt_tokens=4", "rollout.chunk_size=2")
    sampler, prompts = kit.sampler(config), [[5, 6], [8] * 30]
    for asked, expected in ((3, [3, 3]), (20, [20, 18]), (999, [46, 18]), (None, [8, 8])):
        samples = kit.draw(sampler, prompts=prompts, max_new_tokens=asked)
        assert [len(ids) for ids in kit.response_ids(samples)] == expected
        plain = kit.plain_logprobs(tiny.plain(name), samples)
        kit.assert_close(kit.sampled_logprobs(samples), plain)
    with pytest.raises(ray_rlhf.InputError, match="max_new_tokens should be at least 1, not 0"):
        kit.draw(sampler, max_new_tokens=0)


def test_short_responses_are_the_same_and_keep_their_trunks(tmp_path):
    name = model(tmp_path, "gpt2", 4.0, context=8192)
    budget = len(kit.PROMPT_IDS) * 270 * 32 * 4
    fixed, found = (
        kit.draw(kit.sampler(kit.settings(name, TOP, limit)), cache_bytes=budget)
        for limit in (FIXED, AUTO)
    )
    assert kit.response_ids(found) == kit.response_ids(fixed)
    assert all(sample.response.trunk and sample.response.ended for sample in found)


def test_long_responses_trunks_stay_within_their_budget(tmp_path):
    name, budget = model(tmp_path, "gpt2", -30.0, context=300), 800 * 32 * 4
    sampler = kit.sampler(kit.settings(name, TOP, AUTO))
    samples = kit.draw(sampler, prompts=[[5, 6]] * 3, cache_bytes=budget)
    kept = [sample.response.trunk for sample in samples if sample.response.trunk]
    assert [len(trunk.response) for trunk in kept] == [298, 298]


def test_rows_leave_the_paged_cache_only_once_they_are_too_long_for_it(tmp_path):
    shape = dict(attention_chunk_size=12, max_position_embeddings=24)
    name = tiny.language_model(tmp_path, "llama", **shape)
    stop = "rollout.stop=[th]"
    samples = kit.draw(kit.sampler(kit.settings(name, TOP, AUTO, stop)), prompts=[[5, 6]] * 12)
    short = [len(sample.tokens.ids) <= 12 for sample in samples]
    assert [sample.response.fast_path for sample in samples] == short and len(set(short)) == 2
    assert "rows of over 12 tokens" in notices.take()[0]


def test_a_gpus_cache_grows_only_if_the_responses_are_long(tmp_path):
    with simulated_cuda():
        config = kit.settings(model(tmp_path, "gpt2", 4.0, 8192), AUTO, "rollout.chunk_size=8")
        sampler = kit.sampler(config)
        engine = sampler.engine
        for _ in range(2):
            kit.draw(sampler, prompts=[[5, 6]] * 8)
        assert sampler.engine is engine and engine.spec.cache_tokens <= 1024 + 4096
        sampler.cache_budget.note([2000] * 8)
        kit.draw(sampler, prompts=[[5, 6]] * 8)
        assert 8 * 2000 <= sampler.engine.spec.cache_tokens <= 8 * 4096


def test_vllm_is_sized_by_the_longest_prompt_and_not_by_the_context(project):
    meta.write_model("0.6B", num_hidden_layers=2, max_position_embeddings=131072)
    meta.write_prompts("long.jsonl", 4, 100)
    plan = meta.planned("tiny.yaml", ["model.name=0.6B", "data={train: long.jsonl}", AUTO], 1, 80)
    assert kit.served_adapter(plan.config).max_tokens == 100 + 4096


def test_samples_fit_a_teacher_with_a_shorter_context(project):
    tiny.language_model(project / "teacher", "gpt2", max_position_embeddings=32)
    given = ["cluster.inline=true", "algorithm={name: distill, teacher: teacher}", "rewards=[]"]
    run = ray_rlhf.train("tiny.yaml", [*given, AUTO, "train.steps=1"])
    lines = kit.json_lines(run / "samples.jsonl")
    assert max(len(line["prompt_ids"] + line["response_ids"]) for line in lines) == 32


def test_a_run_on_other_held_out_rows_resumes_and_the_commands_cut_nothing(project):
    name = model(project / "small", "gpt2", 2.0, context=40)
    given = ["cluster.inline=true", f"model.name={name}", AUTO, "train.schedule=constant"]
    given += ["algorithm.aggregation=constant", "algorithm.overlong_tokens=30"]
    whole = ray_rlhf.train("tiny.yaml", [*given, "train.steps=2", "output_dir=whole"])
    ray_rlhf.train("tiny.yaml", [*given, "train.steps=1"])
    kit.write_lines(project / "long.jsonl", [{"prompt": "#" * 39}])
    run = ray_rlhf.train("tiny.yaml", [*given, "train.steps=2", "data.eval=long.jsonl"])
    kit.assert_same_run(run, whole)

    kit.write_lines(project / "longer.jsonl", [{"prompt": "#" * 39}, {"prompt": "#" * 40}])
    for arguments in ("eval", run, "data.eval=longer.jsonl"), ("generate", run, "#" * 40):
        said = " ".join(kit.command(*arguments, status=2).stderr.split())
        assert "the prompt is over 39 tokens" in said and "data.truncate" in said
