"""Several ranks against one process."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

import ray_rlhf
from ray_rlhf.training.ranks import Ranks
from tests import kit, tiny

PPO = ["algorithm.name=ppo", "algorithm.epochs=1", "algorithm.minibatch_size=3"]
# Five samples of uneven length, in micro-batches that the ranks get uneven numbers of.
FIVE = ["rollout.samples_per_prompt=1", "train.batch_size=5", *PPO]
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
    "nf4": ("offline.yaml", ["model.quantization=nf4", "lora.init=loftq"], []),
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
        for name in ("reward_model", "dpo", "ilql")
    },
}


def on_ranks(count, jobs):
    Path("jobs.json").write_text(json.dumps(jobs))
    command = [sys.executable, Path(__file__).with_name("ranked.py"), "jobs.json"]
    ranks = [subprocess.Popen([*command, str(rank), str(count)]) for rank in range(count)]
    try:
        assert [rank.wait(400) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()


def test_three_ranks_carry_a_run_on_and_hand_it_back(project):
    """One process takes steps 1 and 4, so checkpoints cross to another number of ranks."""
    for architecture in ("gemma2", "t5"):
        tiny.language_model(project / architecture, architecture)
    shared = ["cluster.inline=true", "learner.micro_batch_tokens=24", "train.learning_rate=1e-3"]
    jobs = []
    for name, (config, maths, layout) in CASES.items():
        own = [*shared, *maths, f"output_dir=ranks/{name}"]
        ray_rlhf.train(config, [*own, "train.steps=4", f"output_dir=alone/{name}"])
        ray_rlhf.train(config, [*own, "train.steps=1"])
        jobs.append((config, [*own, *layout, "train.steps=3"]))
    on_ranks(3, jobs)

    # The result that ZeRO-3 gathered, in plain PEFT.
    run = project / "ranks/stage 3"
    last = kit.json_lines(run / "eval_samples.jsonl")[-1]
    sample = kit.sample(last["prompt_ids"], last["response_ids"])
    found, base = (
        kit.plain_logprobs(tiny.plain("gemma2", adapter), [sample]).sum().item()
        for adapter in (run / "adapter", None)
    )
    assert found == pytest.approx(last["logprob"], abs=1e-4) != base

    for name, (config, maths, _) in CASES.items():
        run = ray_rlhf.train(config, [*shared, *maths, f"output_dir=ranks/{name}", "train.steps=4"])
        kit.assert_same_run(run, project / "alone" / name, within=2e-5)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_every_row_counts_once_and_every_rank_works_as_often(seed, packed):
    draw = random.Random(seed)
    lengths = [draw.randint(1, 30) for _ in range(12)]
    rows, count = draw.sample(range(12), draw.randint(1, 12)), draw.randint(1, 5)
    prompts = [(draw.randrange(3),) for _ in lengths if packed]
    hands = [Ranks(rank, count).deal(rows, lengths, 40, prompts) for rank in range(count)]
    assert len({len(hand) for hand in hands}) == 1
    parts = [part for hand in hands for part in hand]
    assert sorted(row for part in parts if part.counts for row in part.rows) == sorted(rows)
    assert all(
        part.rows and sum(lengths[row] - packed for row in part.rows) <= 40 for part in parts
    )
