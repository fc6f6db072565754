"""`auto` and `plan` at large models' shapes, against the bytes that the meta device holds."""

import json
import re
from unittest.mock import patch

import numpy as np
import pytest
import transformers as hf

import ray_rlhf
from ray_rlhf import RunError
from ray_rlhf.config.base import with_values
from ray_rlhf.core.hardware import Hardware
from ray_rlhf.planning.auto import as_stored
from ray_rlhf.planning.memory import Estimator
from ray_rlhf.planning.placement import Node, find_placements
from ray_rlhf.planning.sizing import fullest, reduce_learner_memory, still_fits
from ray_rlhf.rollout.kv_cache import PAGE_TOKENS, pages_for
from ray_rlhf.rollout.rows import Row
from ray_rlhf.rollout.scheduler import Scheduler
from ray_rlhf.store.finished import open_run
from tests import kit, meta
from tests.cuda import simulated_cuda

# 32 groups of 8 to a step, and 256 prompts held out. Every prompt has 1,024 tokens.
LARGE = [
    "model={name: 7B}",
    "data={train: long.jsonl, eval: eval_long.jsonl, max_prompt_tokens: 1024}",
    "rollout={max_new_tokens: 256}",
    "train.batch_size=256",
    "eval.max_rows=256",
    "learner.zero_stage=0",
]


@pytest.fixture
def large(project):
    meta.write_model("7B")
    meta.write_prompts("long.jsonl", 256, 1024)


@pytest.mark.parametrize(("gb", "quantization"), [kit.long(24, "nf4"), (80, "none")])
def test_auto_fits_one_gpu_and_the_estimates_are_near(large, gb, quantization):
    gib = gb * 1e9 / 2**30
    plan = meta.planned("tiny.yaml", [*LARGE, f"model.quantization={quantization}"], 1, gib)
    estimated, peaks = Estimator(plan)(plan.config), meta.counted(plan)
    assert list(peaks) == ["learner"] and peaks["learner"] < gib
    for role, peak in peaks.items():
        assert estimated[role] == pytest.approx(peak, rel=0.25)


@pytest.mark.parametrize(
    ("model", "prompt", "responses", "given"),
    [
        kit.long("4B", 512, [512], ["algorithm.name=ppo", "rollout.samples_per_prompt=1"]),
        # The fullest micro-batch has short responses, each with a copy of its prompt's keys.
        ("0.6B", 1024, [256, 40], ["rollout.samples_per_prompt=8"]),
    ],
    ids=["4B-unshared", "0.6B-shared"],
)
def test_the_learners_estimate_is_within_15_percent(project, model, prompt, responses, given):
    meta.write_model(model)
    meta.write_prompts("long.jsonl", 256, prompt)
    given = [*LARGE, f"model.name={model}", f"rollout.max_new_tokens={responses[0]}", *given]
    given += ["rollout.workers=1", "learner.micro_batch_tokens=8192", "learner.activations=keep"]
    plan = meta.planned("tiny.yaml", given, 2, 80)
    counted = meta.counted_learner(plan, responses)
    assert Estimator(plan)(plan.config)["learner"] == pytest.approx(counted, rel=0.15)


def scheduled(plan, lengths):
    """The real scheduler's work on a step's rows, if their responses have these lengths.

    Returns the rows, and for each host sync how many decode, how many wait, and the free pages.
    """
    config, history = plan.config, []
    pages = pages_for(config.rollout.kv_cache_tokens) + 2
    scheduler = Scheduler(pages, config.rollout.chunk_size, config.learner.micro_batch_tokens)
    prompts = plan.data.train.take(range(config.prompts_per_step))
    rows = [
        Row(index, list(prompts[index // config.group_size].ids), [], np.empty(0), False, length)
        for index, length in enumerate(lengths)
    ]
    for row in rows:
        scheduler.add(row, None, tuple(row.prompt))
    while scheduler.can_decode:
        scheduler.schedule(steps=12)
        history.append((len(scheduler.running), len(scheduler.waiting), scheduler.allocator.free))
        for sequence in scheduler.running:
            sequence.row.ids += [1] * min(12, sequence.row.room)
            sequence.cached = sequence.position
        for sequence in scheduler.retire():
            scheduler.remove(sequence.row)
    return rows, history


def test_long_responses_on_24_gb_decode_as_many_rows_as_the_pages_hold(project):
    meta.write_model("8B")
    meta.write_prompts("long.jsonl", 32, 128)
    given = [*LARGE, "model={name: 8B, quantization: nf4}"]
    given += ["rollout.max_new_tokens=8192", "rollout.samples_per_prompt=8"]
    gib = 24e9 / 2**30
    plan = meta.planned("tiny.yaml", given, 1, gib)
    lengths = np.random.default_rng(0).lognormal(6.5, 1, 256).clip(1, 8192).astype(int).tolist()
    rows, history = scheduled(plan, lengths)
    assert [len(row.ids) for row in rows] == lengths and max(lengths) == 8192
    assert not plan.notes
    assert Estimator(plan)(plan.config)["learner"] == pytest.approx(0.9 * gib, abs=0.01)
    assert history[0][0] == 256
    # Whenever a row waits, the cache is nearly full, with far more rows than fit at full length.
    tokens = plan.config.rollout.kv_cache_tokens
    running, _, free = np.array([moment for moment in history if moment[1]]).T
    assert free.max() * PAGE_TOKENS < 0.1 * tokens and running.mean() > 5 * tokens / 8192


@pytest.mark.parametrize(("prompt", "response"), [(18, 16), (17, 33), (100, 15), (32, 1)])
def test_with_the_worst_case_no_row_waits_for_pages(project, prompt, response):
    meta.write_prompts("long.jsonl", 8, prompt)
    given = ["data={train: long.jsonl}", f"rollout.max_new_tokens={response}"]
    plan = meta.planned("tiny.yaml", [*given, "train.batch_size=16"], 1, 80)
    _, history = scheduled(plan, [response] * 16)
    assert {(running, waiting) for running, waiting, _ in history} == {(16, 0)}


def test_the_cache_holds_the_worst_case_of_training_or_evaluation_if_it_fits(large):
    def cache(*overrides, gpus=1):
        given = [*LARGE, "rollout.samples_per_prompt=8", *overrides]
        return meta.planned("tiny.yaml", given, gpus, 140).config.rollout.kv_cache_tokens

    responses = 256 * (256 + 2 * PAGE_TOKENS)
    assert cache("data.eval=null") == 32 * 1024 + responses
    assert cache("data.eval=null", gpus=8) == (32 * 1024 + responses) // 8
    assert cache() == 256 * 1024 + responses  # no held-out prompt is shared
    assert cache("rollout.kv_cache_tokens=2000") == 2000


@pytest.mark.parametrize(("gib", "quantization"), [(24, "nf4"), (80, "none")])
def test_short_rows_in_a_long_context_are_planned_by_their_lengths(project, gib, quantization):
    meta.write_model("7B", max_position_embeddings=131072)
    meta.write_prompts("long.jsonl", 64, 100)
    given = [f"model={{name: 7B, quantization: {quantization}}}", "data={train: long.jsonl}"]
    given += ["train.batch_size=256", "train.steps=50"]
    limited = ["data.max_prompt_tokens=100", "rollout.max_new_tokens=256"]
    plans = [
        meta.planned("tiny.yaml", [*given, *own], 1, gib)
        for own in (limited, ["rollout.max_new_tokens=auto"])
    ]
    caches = [plan.choices.pop("rollout.kv_cache_tokens") for plan in plans]
    assert plans[0].choices == plans[1].choices and caches[0] <= caches[1]
    fixed, open_ended = (Estimator(plan)(plan.config)["learner"] for plan in plans)
    assert open_ended == pytest.approx(fixed, rel=0.02)
    if gib == 80:  # the cache may grow, and a row of full length still has room
        full = Estimator(plans[1]).at_full_length()(plans[1].config)
        assert caches[1] > caches[0] and full["learner"] <= 0.9 * gib


def test_a_cache_too_small_for_the_longest_row_is_refused_without_weights(large):
    refusal = kit.command("train", "tiny.yaml", *LARGE, "rollout.kv_cache_tokens=1279", status=2)
    said = " ".join(refusal.stderr.split())
    assert "rollout.kv_cache_tokens is 1279" in said
    assert "1280 tokens (a prompt of 1024 and rollout.max_new_tokens of 256)" in said


@pytest.mark.parametrize(("given", "last"), [("auto", 1280), (9000, 9000)])
def test_running_out_of_memory_shrinks_only_a_cache_that_auto_chose(large, given, last):
    plan = meta.planned("tiny.yaml", [*LARGE, f"rollout.kv_cache_tokens={given}"], 1, 80)
    with pytest.raises(RunError, match="ran out of GPU memory"):
        while True:
            plan, _ = reduce_learner_memory(plan)
    assert plan.config.rollout.kv_cache_tokens == last


def test_a_run_on_one_gpu_loads_the_base_once_and_does_not_store_its_caches_size(project, capsys):
    kind = hf.AutoModelForCausalLM
    with (
        simulated_cuda(),
        patch.object(kind, "from_pretrained", wraps=kind.from_pretrained) as load,
    ):
        run = ray_rlhf.train("tiny.yaml", ["train.steps=1", "cluster.inline=true"])
    assert load.call_count == 1
    assert re.search(r"kv_cache_tokens=\d+", capsys.readouterr().out)
    assert open_run(str(run)).config.rollout.kv_cache_tokens == "auto"


@pytest.mark.parametrize("given", ["auto", "true", "false"])
def test_a_run_stores_compile_only_if_the_user_set_it(given):
    names = "rollout.compile", "learner.compile"
    config = ray_rlhf.load_config("demo", [f"{name}={given}" for name in names])
    chosen = dict.fromkeys(names, given != "false")
    assert as_stored(with_values(config, chosen), config) == config


@pytest.mark.parametrize(
    ("model", "gpus", "gib", "given", "advised"),
    [
        ("7B", 1, 7, ["rollout.workers=1"], "rollout.workers=0"),
        kit.long("32B", 4, 9, ["rollout.workers=4"], "model.quantization=nf4"),
        ("70B", 8, 16, ["learner={workers: 4, zero_stage: 3}", "rollout.workers=4"], "engine=vllm"),
        ("30B-A3B", 1, 7, ["lora.expert_rank=2"], "model.quantization=nf4"),
    ],
)
def test_a_run_that_takes_plans_advice_fits(project, model, gpus, gib, given, advised):
    """The models have their real widths, and a few blocks. vLLM's own memory cannot be counted."""
    meta.write_model(model, num_hidden_layers=8 if gpus == 8 else 6)
    meta.write_prompts("long.jsonl", 8, 256)
    given = [*LARGE[1:3], f"model={{name: {model}}}", "train.batch_size=32", *given]
    given += ["data.max_prompt_tokens=256"]
    asked = "plan", "tiny.yaml", *given, f"--gpus={gpus}", f"--memory={gib}", "--json"
    advice = json.loads(kit.command(*asked).stdout)["advice"]
    assert advised in " ".join(advice)

    plan = meta.planned("tiny.yaml", [*given, *advice], gpus, gib)
    # The estimate keeps room to unpack weights, so that a failed kernel costs only speed.
    with patch("ray_rlhf.kernels.packed_matmul.serves", lambda *_: False):
        estimated, peaks = Estimator(plan)(plan.config), meta.counted(plan)
    placements = find_placements(plan.config, [Node("", 99, gpus)])
    assert fullest(estimated | peaks, placements)[0] < gib
    assert estimated["learner"] == pytest.approx(peaks["learner"], rel=0.25)


def test_after_a_nodes_loss_the_roles_share_a_gpu_only_if_it_holds_them(large):
    plan = meta.planned("tiny.yaml", [*LARGE, "rollout.workers=1"], 2, 24)
    shared = with_values(plan.config, {"learner.gpus": 0.6, "rollout.gpus": 0.4})

    def fits(config, gib):
        return still_fits(plan, config, Hardware(True, True, 1, gib), 2, [Node("", 9, 1)])

    assert fits(shared, 80) and not fits(shared, 24) and not fits(plan.config, 80)


def test_plan_shows_what_auto_becomes_and_keeps_what_was_given(large):
    def planned(memory, *overrides):
        given = "tiny.yaml", *LARGE, *overrides, "--gpus=1", f"--memory={memory}"
        return kit.command("plan", *given).stdout

    roomy = planned(140)
    assert "chunk_size=256" in roomy and "activations=keep" in roomy
    small = planned(24, "model.quantization=nf4", "learner.micro_batch_tokens=2000")
    assert int(re.search(r"kv_cache_tokens=(\d+)", small)[1]) < 256 * 1024
    assert "micro_batch" not in small
    apart = planned(24, "rollout.workers=1")
    assert "of a GPU that has 24.0" in apart and "add rollout.workers=0" in apart
