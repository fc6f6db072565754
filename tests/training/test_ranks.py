"""Several ranks against one process."""

import json
import os
import random
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest

import ray_rlhf
from ray_rlhf.training.collectives import Ranks
from tests import kit, tiny

SHARED = ["cluster.inline=true", "learner.micro_batch_tokens=24", "train.learning_rate=1e-3"]
PPO = ["algorithm.name=ppo", "algorithm.epochs=1", "algorithm.minibatch_size=3"]
# Five samples of uneven length, in micro-batches that the ranks get uneven numbers of.
FIVE = ["rollout.samples_per_prompt=1", "train.batch_size=5", *PPO]
NF4 = ["model.quantization=nf4", "model.double_quantization=true"]
GSPO = "loss: gspo, aggregation: sequence, epochs: 2, importance: mask"
CISPO = "teacher: teacher, loss: cispo, aggregation: constant, epochs: 2"
CASES = {
    "stage 0": ("tiny.yaml", FIVE, ["learner.zero_stage=0"]),
    "stage 1": ("tiny.yaml", [], ["learner.zero_stage=1", "learner.offload=optimizer"]),
    "stage 2": (
        "tiny.yaml",
        ["rollout.max_staleness=1", "rollout.chunk_size=4", "lora=null", "model.name=gemma2"],
        ["rollout.workers=0"],
    ),
    "stage 3": (
        "tiny.yaml",
        [*FIVE, "algorithm.critic=separate", "rollout.max_staleness=1", "model.name=gemma2"],
        ["learner.zero_stage=3", "learner.activations=recompute"],
    ),
    "dapo": ("tiny.yaml", [*kit.DAPO, "algorithm.entropy_coef=0.1"], ["rollout.workers=0"]),
    "gspo": ("tiny.yaml", [f"algorithm={{name: rloo, {GSPO}}}"], []),
    "cispo": ("tiny.yaml", [f"algorithm={{name: distill, {CISPO}}}"], ["learner.zero_stage=3"]),
    "sapo": (
        "tiny.yaml",
        ["algorithm={name: distill, teacher: gemma2, loss: sapo, epochs: 2}"],
        [],
    ),
    "custom": ("tiny.yaml", ["algorithm={name: custom, path: 'own.py:Reinforce'}"], []),
    "orpo": ("offline.yaml", ["algorithm={name: dpo, loss: orpo}"], []),
    "nf4": ("offline.yaml", ["model.quantization=nf4", "lora.init=loftq"], []),
    "sharded nf4": (
        "tiny.yaml",
        [*NF4, "model.name=mixtral", "lora.expert_rank=2"],
        ["learner.zero_stage=3"],
    ),
    "sharded without lora": (
        "offline.yaml",
        ["lora=null", "model.name=gemma2"],
        ["learner.zero_stage=3"],
    ),
    "sft": (
        "offline.yaml",
        ["model.name=t5", "lora.dropout=0.2"],
        ["learner.zero_stage=3", "learner.offload=all"],
    ),
    **{
        name: (
            "offline.yaml",
            [f"algorithm.name={name}", "lora.dropout=0.1"],
            ["learner.zero_stage=3"],
        )
        for name in ("reward_model", "dpo", "kto", "ilql")
    },
}
LONG = {"gspo", "sapo", "custom", "orpo", "nf4", "sharded without lora", "kto", "ilql"}
LONG |= {"dapo", "reward_model"}
# At the first loss scale, the gradient of so few tokens overflows.
FLOAT16 = [*SHARED, "model.dtype=float16", "train.steps=1", "train.batch_size=4", "data.eval=null"]
FLOAT16 += ["algorithm.scale_advantages=false", "rewards.0.weight=100"]  # so that it overflows


def on_ranks(count, jobs):
    Path("jobs.json").write_text(json.dumps(jobs))
    command = [sys.executable, Path(__file__).with_name("ranked.py"), "jobs.json"]
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    ranks = [
        subprocess.Popen([*command, str(rank), str(count)], env=variables) for rank in range(count)
    ]
    try:
        assert [rank.wait(900) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()


@pytest.fixture(scope="module")
def three_ranks(request, tmp_path_factory, gpt2):
    """A project where each case has had step 1 in one process, and steps 2 and 3 on three ranks.

    The ranks are slow to start, so the same three run all the selected cases.
    """
    tests = [test for test in request.session.items if "three_ranks" in test.fixturenames]
    names = [test.callspec.params["name"] for test in tests if hasattr(test, "callspec")]
    project = kit.write_project(tmp_path_factory.mktemp("ranks"), gpt2)
    with chdir(project):
        for architecture in ("gemma2", "t5", "mixtral"):
            tiny.language_model(project / architecture, architecture)
        tiny.peft_adapter(project / "teacher", gpt2)
        Path("own.py").write_text(kit.documented_code("extending"))
        jobs = []
        for name in dict.fromkeys([*names, "stage 3"]):
            config, maths, workers = CASES[name]
            own = [*SHARED, *maths, f"output_dir=ranks/{name}"]
            ray_rlhf.train(config, [*own, "train.steps=1"])
            jobs.append((config, [*own, *workers, "train.steps=3"]))
        for stage in range(4):
            own = f"learner.zero_stage={stage}", f"output_dir=float16/{stage}"
            jobs.append(("tiny.yaml", [*FLOAT16, *own]))
        jobs.append(("by hand", [*SHARED, "learner.zero_stage=3", "output_dir=by hand"]))
        on_ranks(3, jobs)
        shutil.copytree("ranks/stage 3", "gathered")
    return project


@pytest.mark.parametrize("name", [kit.long(name) if name in LONG else name for name in CASES])
def test_three_ranks_continue_a_run_and_hand_it_back(three_ranks, monkeypatch, name):
    monkeypatch.chdir(three_ranks)
    config, maths, _ = CASES[name]
    run, alone = (
        ray_rlhf.train(config, [*SHARED, *maths, "train.steps=4", f"output_dir={folder}/{name}"])
        for folder in ("ranks", "alone")
    )
    kit.assert_same_run(run, alone, within=2e-5)


def test_grpo_by_hand_on_three_ranks_gives_the_adapter_of_train(three_ranks, monkeypatch):
    monkeypatch.chdir(three_ranks)
    alone = ray_rlhf.train("tiny.yaml", [*SHARED, "data.eval=null", "output_dir=trained"])
    kit.assert_same_run(three_ranks / "by hand", alone, within=2e-5)


def test_three_ranks_repeat_an_update_that_overflows_float16(three_ranks, monkeypatch):
    monkeypatch.chdir(three_ranks)
    (alone,) = kit.json_lines(ray_rlhf.train("tiny.yaml", FLOAT16) / "metrics.jsonl")
    for stage in range(4):
        (found,) = kit.json_lines(three_ranks / f"float16/{stage}/metrics.jsonl")
        assert found["loss_scale"] < 2**16 and found["updates/applied"] == 1
        assert found["grad_norm"] == pytest.approx(alone["grad_norm"], rel=0.01)
        assert found["policy/logprob_gap"] < 0.01


def test_the_adapter_that_zero_3_gathered_loads_in_plain_peft(three_ranks):
    run = three_ranks / "gathered"
    last = kit.json_lines(run / "eval_samples.jsonl")[-1]
    sample = kit.sample(last["prompt_ids"], last["response_ids"])
    found, base = (
        kit.plain_logprobs(tiny.plain(three_ranks / "gemma2", adapter), [sample]).sum().item()
        for adapter in (run / "adapter", None)
    )
    assert found == pytest.approx(last["logprob"], abs=1e-4) != base


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_every_row_counts_once_and_every_rank_works_as_often(seed, packed):
    draw = random.Random(seed)
    lengths = [draw.randint(1, 30) for _ in range(12)]
    rows, count = draw.sample(range(12), draw.randint(1, 12)), draw.randint(1, 5)
    prompts = [(draw.randrange(3),) for _ in lengths if packed]
    shards = [Ranks(rank, count).shard(rows, lengths, 40, prompts) for rank in range(count)]
    assert len({len(shard) for shard in shards}) == 1
    parts = [part for shard in shards for part in shard]
    assert sorted(row for part in parts if part.weight for row in part.rows) == sorted(rows)
    assert all(
        part.rows and sum(lengths[row] - packed for row in part.rows) <= 40 for part in parts
    )
