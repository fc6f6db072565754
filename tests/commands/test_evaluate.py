import json
import math
import shutil
from statistics import fmean, stdev

import pytest

import ray_rlhf
from ray_rlhf.store.journal import Journal
from tests import kit

VOWELS = "rewards.0={type: function, path: 'mine.py:vowels'}"
ONLINE = ["algorithm.name=ppo", "train.batch_size=8", VOWELS]


@pytest.mark.parametrize(
    "overrides",
    [
        [VOWELS, "data.eval_fraction=0.5"],
        ["algorithm.name=reward_model"],
        ["algorithm.name=reward_model", "lora=null"],
        ["algorithm.name=dpo", "model.adapter=start"],
        ["algorithm.name=dpo", "lora=null"],
        ["algorithm.name=ilql", VOWELS],
        ["algorithm.name=ilql", "lora=null", "model.name={t5}", VOWELS],
        [*ONLINE, "model.adapter=start"],
    ],
    ids=" ".join,
)
def test_eval_repeats_a_runs_last_evaluation_wherever_it_has_moved(project, t5, overrides):
    if "model.adapter=start" in overrides:
        ray_rlhf.train("offline.yaml", ["output_dir=start"])
    run = ray_rlhf.train("offline.yaml", [one.replace("{t5}", t5) for one in overrides])
    first, *_, last = kit.json_lines(run / "metrics.jsonl")
    expected = {name: value for name, value in last.items() if name.startswith("eval/")}
    scores = {line["step"]: line["scores"] for line in kit.json_lines(run / "eval_scores.jsonl")}
    assert list(scores) == [0, 3] and scores[3].keys() & {"eval/reward", "eval/loss"}
    for name, values in scores[3].items():
        assert fmean(values) == pytest.approx(last[name])
    found = json.loads(kit.command("eval", shutil.move(run, "moved"), "--json").stdout)
    assert found == pytest.approx(expected, abs=1e-4)
    assert found != pytest.approx({name: first[name] for name in found}, abs=1e-2)


def test_logged_samples_have_their_gold_answer(project):
    kit.write_lines(project / "gold.jsonl", [{"prompt": "when", "answer": 7}, {"prompt": "the"}])
    run = ray_rlhf.train("offline.yaml", [*ONLINE, "data.eval=gold.jsonl", "train.steps=1"])
    lines = kit.json_lines(run / "eval_samples.jsonl")[:2]
    assert [line.get("gold", "absent") for line in lines] == ["7", "absent"]
    assert [one.gold for one in Journal(run).first_and_last_samples()[0]] == ["7", None]


def test_eval_takes_other_data_and_says_when_it_has_none(project):
    run = ray_rlhf.train("offline.yaml", ["data.eval=null"])
    assert "held no data out" in kit.command("eval", run, status=2).stderr
    assert kit.command("eval", run, "data.eval=eval_rows.jsonl").stdout.startswith("eval/loss")
    assert f"give {run}" in kit.command("eval", run / "adapter", status=2).stderr
    shutil.rmtree(run / "adapter")
    assert "has not finished" in kit.command("eval", run, status=2).stderr


def test_eval_never_scores_rows_that_were_trained_on(project):
    run = ray_rlhf.train("offline.yaml", ["data.eval_fraction=0.25"])
    assert len({kit.command("eval", run, f"seed={seed}").stdout for seed in range(4)}) == 1
    assert "lora is fixed" in kit.command("eval", run, "lora.rank=2", status=2).stderr
    kit.write_lines(project / "mixed.jsonl", kit.ROWS + kit.EVAL_ROWS)
    refusal = kit.command("eval", run, "data.eval=mixed.jsonl", status=2).stderr
    assert "3 dropped, as the run was trained on its prompt" in refusal
    assert "8 rows" in kit.command("eval", run, "data.eval=mixed.jsonl", "data.train=null").output
    kit.write_lines(project / "rows.jsonl", kit.ROWS[::-1])
    assert "no longer give the rows" in kit.command("eval", run, status=2).stderr


def test_pass_at_k_and_named_sets_are_over_prompts_and_need_no_training(project):
    kit.write_lines(project / "two.jsonl", kit.EVAL_ROWS[:2])
    given = ["rewards.0.path=mine.py:rare", "eval.samples_per_prompt=4", "cluster.inline=true"]
    given += ["data.eval_sets.small=two.jsonl", "train.log_samples=16", "train.steps=1"]
    printed = kit.command("train", "tiny.yaml", *given, "train.print_samples=2").stdout
    assert printed.count("\nsample at step 1, reward") == 2
    assert "small at step 1: reward" in printed and "pass@k" in printed
    first = kit.json_lines(project / "runs/tiny/metrics.jsonl")[0]
    rewards = [line["reward"] for line in kit.json_lines(project / "runs/tiny/eval_samples.jsonl")]
    groups = [rewards[at : at + 4] for at in range(0, 16, 4)]
    assert first["eval/pass@4"] == first["eval/pass@k"] == fmean(map(max, groups))
    assert first["eval/pass@4"] > first["eval/pass@1"] == first["eval/reward"]
    assert first["eval/stderr"] == pytest.approx(stdev(map(fmean, groups)) / 2)
    assert first["eval/small/reward"] == fmean(rewards[:8])
    assert {"step": 0} | ray_rlhf.evaluate("tiny.yaml", given) == pytest.approx(first, abs=1e-5)


def test_named_sets_alone_have_their_own_losses(project):
    kit.write_lines(project / "two.jsonl", kit.EVAL_ROWS[2:])
    given = [
        "algorithm.name=dpo",
        "data.eval=null",
        "data.eval_sets={a: two.jsonl, b: eval_rows.jsonl}",
    ]
    scores = Journal(run := ray_rlhf.train("offline.yaml", given)).eval_scores(3)
    assert scores["eval/a/loss"] == pytest.approx(scores["eval/b/loss"][2:], abs=1e-4)
    assert json.loads((run / "best/best.json").read_text())["metric"] == "eval/a/loss"


def test_two_steps_or_a_run_and_its_base_are_compared_row_by_row(project):
    run = ray_rlhf.train("offline.yaml", ["eval.every=1", "train.checkpoint_every=1"])
    losses = [Journal(run).eval_scores(step)["eval/loss"] for step in range(4)]
    for against, step in (("2", 2), ("offline.yaml", 0)):
        found = json.loads(kit.command("eval", run, "--against", against, "--json").stdout)
        gaps = [a - b for a, b in zip(losses[3], losses[step], strict=True)]
        wanted = {"mean": fmean(gaps), "stderr": stdev(gaps) / 2}
        assert found["difference"]["eval/loss"] == pytest.approx(wanted, abs=1e-4)
    assert "+0.0000 ± 0.0000" in kit.command("eval", run, "--against=best").stdout
    other = ray_rlhf.train("offline.yaml", ["output_dir=other", "data.eval_fraction=0.5"])
    assert "same rows" in kit.command("eval", run, "--against", other, status=2).stderr
    assert "--step needs a run" in kit.command("eval", "tiny.yaml", "--step=1", status=2).stderr


def test_both_sides_of_a_comparison_are_scored_with_the_rewards_of_the_first(project):
    (project / "high.py").write_text("def high(responses): return [100] * len(responses)")
    high = "rewards.0={type: function, path: 'high.py:high'}"
    run = ray_rlhf.train("offline.yaml", [VOWELS, "train.steps=1"])
    others = [
        ray_rlhf.train("offline.yaml", [*rewards, "train.steps=1", f"output_dir={name}"])
        for name, rewards in (("high", [high]), ("none", []))
    ]
    (project / "high.py").unlink()
    for other in others:
        found = json.loads(kit.command("eval", run, "--against", other, "--json").stdout)
        assert found["against"]["eval/reward"] == found["metrics"]["eval/reward"] > 0
    untrained = json.loads(kit.command("eval", run, "--against=offline.yaml", "--json").stdout)
    first = kit.json_lines(run / "metrics.jsonl")[0]
    assert untrained["against"]["eval/reward"] == first["eval/reward"]


def test_a_plain_model_scores_as_step_0_of_an_sft_run(project, gpt2):
    before = kit.json_lines(ray_rlhf.train("offline.yaml", ["train.steps=1"]) / "metrics.jsonl")[0]
    metrics = ray_rlhf.evaluate(gpt2, ["data.eval=eval_rows.jsonl", "model.dtype=float32"])
    assert metrics["eval/loss"] == pytest.approx(before["eval/loss"], abs=1e-5)


@pytest.mark.parametrize("split", [False, True])
def test_evaluate_takes_what_train_was_given_in_memory(project, split):
    def length(responses):
        return [len(text) for text in responses]

    rows = {"data": kit.PROMPTS, "eval_data": kit.EVAL_PROMPTS}
    overrides = ["cluster.inline=true", "train.steps=1"]
    if split:
        rows = {"data": kit.PROMPTS + kit.EVAL_PROMPTS}
        overrides += ["data.eval=null", "data.eval_fraction=0.5"]
    run = ray_rlhf.train("tiny.yaml", overrides, rewards=length, **rows)
    first, *_, last = kit.json_lines(run / "metrics.jsonl")
    once = {name: iter(given) for name, given in rows.items()}
    assert ray_rlhf.evaluate(run, rewards=length, **once)["eval/reward"] == last["eval/reward"]
    untrained = ray_rlhf.evaluate("tiny.yaml", overrides, rewards=length, **rows)
    assert untrained["eval/reward"] == first["eval/reward"]
    with pytest.raises(ray_rlhf.InputError, match=f"in memory; pass .* as {[*rows][-1]}="):
        ray_rlhf.evaluate(run, rewards=length)
    with pytest.raises(ray_rlhf.InputError, match="passed in memory; pass it to evaluate"):
        ray_rlhf.evaluate(run, **rows)

    mixed = [*kit.PROMPTS, "a new one"]  # all but the last were, or may have been, trained on
    with pytest.raises(ray_rlhf.InputError, match="trained on its prompt"):
        ray_rlhf.evaluate(run, rewards=length, data=rows["data"], eval_data=mixed)


def test_the_output_has_every_response_of_every_set_and_of_both_sides(project):
    rows = [{"prompt": kit.chat(x), "notes": x * 600, "odd": [math.nan]} for x in kit.EVAL_PROMPTS]
    given = ["eval.samples_per_prompt=3", "data.eval_sets.small=two.jsonl", "data.eval=all.jsonl"]
    kit.write_lines(project / "all.jsonl", rows)
    kit.write_lines(project / "two.jsonl", rows[2:])
    run = ray_rlhf.train("tiny.yaml", [*given, "cluster.inline=true", "train.steps=1"])
    options = "--against", "tiny.yaml", "--json", "--output", "out/all.jsonl"
    metrics = json.loads(kit.command("eval", run, *given, *options).stdout)
    lines = kit.json_lines(project / "out/all.jsonl")
    places = [
        (name, row, n)
        for name, size in ((None, 4), ("small", 2))
        for row in range(size)
        for n in range(3)
    ]
    assert [(x["eval_set"], x["row"], x["sample"]) for x in lines] == 2 * places
    assert [x["model"] for x in lines] == 18 * ["this"] + 18 * ["against"]
    assert fmean(x["reward"] for x in lines[:12]) == pytest.approx(
        metrics["metrics"]["eval/reward"]
    )
    small = fmean(x["rewards"]["vowels"] for x in lines[30:])
    assert small == pytest.approx(metrics["against"]["eval/small/reward"])
    assert all(x["reward"] == sum(map(x["response"].count, "aeiou")) for x in lines)
    assert lines[0]["columns"] == {"notes": rows[0]["notes"], "odd": [None]}
    assert lines[0]["messages"] == kit.chat(kit.EVAL_PROMPTS[0], lines[0]["response"])

    ray_rlhf.evaluate(run, output="out/all.jsonl")
    alone = kit.json_lines(project / "out/all.jsonl")
    assert [line | {"model": "this"} for line in alone] == lines[:18]


def test_with_no_reward_the_output_and_the_worst_rows_have_each_rows_loss_for_a_token(project):
    rows = [{"prompt": "when", "response": " good" * n} for n in (1, 9, 3)]
    kit.write_lines(project / "eval_rows.jsonl", rows)
    run = ray_rlhf.train("offline.yaml", ["train.log_samples=2"])
    loss = ray_rlhf.evaluate(run, output="rows.out")["eval/loss"]
    lines = kit.json_lines(project / "rows.out")
    assert [{key: line[key] for key in ("prompt", "response")} for line in lines] == rows
    losses = [line["loss"] for line in lines]
    assert fmean(losses, [len(line["response_ids"]) for line in lines]) == pytest.approx(loss)
    worst = [sample.loss for sample in Journal(run).worst_samples()[3]]
    assert worst == pytest.approx(sorted(losses, reverse=True)[:2], abs=1e-4)


@pytest.mark.parametrize("output", ["eval_rows.jsonl", ".", "tiny.yaml/x.jsonl", "s3://b/x.jsonl"])
def test_an_output_that_would_lose_something_is_refused_at_once(project, output):
    assert output in kit.command("eval", "absent", "--output", output, status=2).stderr
    assert kit.json_lines(project / "eval_rows.jsonl") == kit.EVAL_ROWS
