"""The best step, and using any stored one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ray_rlhf
from ray_rlhf.store.record import changes_scores
from tests import kit, tiny

# Training rewards vowels up to step 3, and then punishes them. The held-out reward never turns.
TURNING = """
def vowels(responses):
    return [sum(map(text.count, 'aeiou')) for text in responses]
def turning(responses, trainer_state):
    return [count * (1 if trainer_state.global_step < 3 else -1) for count in vowels(responses)]
"""
TURNS = [
    "rewards=[{type: function, path: 'mine.py:turning'}, "
    "{type: function, path: 'mine.py:vowels', eval_only: true}]",
    "train.keep_best=eval/vowels",
    "eval={every: 1, samples_per_prompt: 8}",
    "train.batch_size=32",
    "train.learning_rate=0.02",
]
# Its held-out rows have another response than its training rows, so their loss soon rises.
OVERFITS = ["data.eval=other.jsonl", "eval.every=1", "train.learning_rate=0.05"]


@pytest.fixture(autouse=True)
def _files(project):
    Path("mine.py").write_text(TURNING)
    kit.write_lines(Path("other.jsonl"), [row | {"response": " was bad"} for row in kit.EVAL_ROWS])


def train(*overrides, config="offline.yaml", status=0):
    return kit.command("train", config, "cluster.inline=true", *overrides, status=status)


def curve(run, metric="eval/loss"):
    return [line[metric] for line in kit.json_lines(Path(run, "metrics.jsonl"))]


def best_step(run):
    return json.loads(Path(run, "best/best.json").read_text())["step"]


def evaluated(*arguments):
    return json.loads(kit.command("eval", *arguments, "--json").stdout)


def test_the_export_of_the_best_step_has_the_peaks_score_also_after_a_resume(gpt2):
    for steps in (6, 8):
        printed = train(*TURNS, f"train.steps={steps}", config="tiny.yaml").stdout
        scores = curve("runs/tiny", "eval/vowels")
        peak = scores.index(max(scores))
        assert 0 < peak < 6 and scores[-1] < scores[peak] - 0.5, scores
        assert f"The best step is {peak}" in printed
        kit.command("export", "runs/tiny", "merged", "--step", "best")
        found = evaluated("tiny.yaml", *TURNS, "model.name=merged")
        assert found["eval/vowels"] == pytest.approx(scores[peak])
    assert "checkpoint of step 6" in printed
    assert f"for {peak} steps" in Path("merged/README.md").read_text()
    line = next(
        x for x in kit.json_lines(Path("runs/tiny/eval_samples.jsonl")) if x["step"] == peak
    )
    sample = kit.sample(line["prompt_ids"], line["response_ids"])
    plain = kit.plain_logprobs(tiny.plain(gpt2, "runs/tiny/best"), [sample]).sum().item()
    assert plain == pytest.approx(line["logprob"], abs=1e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        ["lora=null"],
        ["algorithm.name=reward_model"],
        ["algorithm.name=ilql"],
        ["model.quantization=nf4", "lora.init=loftq", "lora.loftq_rounds=2"],
    ],
    ids=" ".join,
)
def test_a_checkpoint_of_an_unfinished_run_scores_as_it_did_then(overrides):
    run = ray_rlhf.train("offline.yaml", [*overrides, "eval.every=1", "train.checkpoint_every=1"])
    shutil.rmtree(next(run.glob("[am]*/")))
    for step in (2, "best"):
        wanted = curve(run)[best_step(run) if step == "best" else step]
        assert ray_rlhf.evaluate(run, step=step)["eval/loss"] == pytest.approx(wanted, abs=1e-4)


def test_a_step_that_is_not_stored_is_refused_with_the_list():
    train("train.checkpoint_every=1")
    for step in ("1", "last"):
        refusal = kit.command("generate", "runs/offline", "the", "--step", step, status=2).stderr
        assert "its stored steps are: 2, 3 (best)" in refusal
    assert ray_rlhf.generate("runs/offline", "the", step=3) == ray_rlhf.generate(
        "runs/offline", "the"
    )
    assert (
        "did you mean 'eval/loss'"
        in train("output_dir=a", "train.keep_best=eval/los", status=2).stderr
    )
    assert "needs train.keep_best" in train("train.patience=1", "data.eval=null", status=2).stderr


def test_patience_counts_across_a_resume_and_gives_a_result():
    train(*OVERFITS, "train.steps=12", "output_dir=whole", "train.keep_best=null")
    assert not Path("whole/best").exists()
    losses = curve("whole")
    low = next(at for at in range(9) if losses[at] <= min(losses[: at + 4]))
    train(*OVERFITS, f"train.steps={low + 1}", "train.patience=3")
    printed = train(*OVERFITS, "train.steps=12", "train.patience=3").stdout
    assert f"stopped after step {low + 3}" in printed and best_step("runs/offline") == low
    assert curve("runs/offline") == losses[: low + 4] and Path("runs/offline/adapter").is_dir()
    assert "finished already" in train(*OVERFITS, "train.steps=12", "train.patience=2").stdout


def test_more_patience_or_force_goes_on_and_a_mended_reward_starts_a_new_best():
    source = "def vowels(responses, trainer_state): return [{}trainer_state.global_step] * 4"
    Path("mine.py").write_text(source.format("100 - "))
    given = "train.steps=7", "eval.every=1", "train.batch_size=4", "train.patience=1"
    for more, last in ([], 1), (["train.patience=2"], 2), (["train.resume=force"], 3):
        train(*given, *more, config="tiny.yaml")
        assert curve("runs/tiny", "eval/reward") == [100, *(100 - step for step in range(last))]
    Path("mine.py").write_text(source.format(""))
    assert "train.resume=force" in train(*given, config="tiny.yaml", status=2).stderr
    printed = train(*given, "train.patience=2", config="tiny.yaml").stdout
    assert "best step so far (0) is now in" in printed and best_step("runs/tiny") == 7
    mended = {"step": 3, "changes": ["rewards.0.path's mine.py has other content"]}
    assert kit.json_lines(Path("runs/tiny/forced.jsonl"))[-1] == mended


@pytest.mark.parametrize(
    ("metric", "stale", "sound"),
    [
        ("eval/reward", "rewards.0.url rewards.0.weight rollout.top_p env.max_turns", "eval.every"),
        ("eval/reward", "data.eval eval.temperature model.dtype sandbox.seconds", "data.train"),
        ("eval/reward", "seed", "rewards.(judge).path data.eval_sets.b algorithm.kl_coef"),
        ("eval/b/judge", "rewards.(judge).path data.eval_sets.b", "rewards.0.url data.eval"),
        ("eval/vowels", "rewards.0.args.weight", "rewards.0.weight train.learning_rate"),
        ("loss", "algorithm.kl_coef data.train", "data.eval"),
    ],
)
def test_a_best_step_is_stale_only_after_a_change_of_what_its_metric_depends_on(
    metric, stale, sound
):
    judge = "rewards.1={type: function, path: 'mine.py:rare', id: judge, eval_only: true}"
    config = ray_rlhf.load_config("tiny.yaml", [judge, "data.eval_sets.b=other.jsonl"])
    found = [name for name in f"{stale} {sound}".split() if changes_scores(name, metric, config)]
    assert found == stale.split()


def test_going_back_to_a_checkpoint_brings_back_the_best_as_of_then(s3):
    class Crashes:
        def on_step(self, step, metrics):
            if step == 4:
                raise KeyboardInterrupt

    given = ["eval.every=1", "train.checkpoint_every=2", f"output_dir={s3}/run", "train.steps=5"]
    with pytest.raises(KeyboardInterrupt):
        ray_rlhf.train("offline.yaml", given, callbacks=Crashes)
    assert "2, 4 (best)" in kit.command("eval", f"{s3}/run", "--step=9", status=2).stderr
    two = evaluated(f"{s3}/run@2")
    train(*given, "train.steps=2")
    run = kit.download(f"{s3}/run", Path("copy"))
    assert best_step(run) == 2 and not (run / "earlier_best").exists()
    assert evaluated(f"{s3}/run", "--step=best") == two
    assert two["eval/loss"] == pytest.approx(curve(run)[2], abs=1e-4)
    train(f"model.adapter={s3}/run@best", "train.steps=1")
    assert curve("runs/offline")[0] == pytest.approx(two["eval/loss"], abs=1e-4)


def test_a_best_step_of_other_rows_is_not_compared_with_but_set_aside():
    train()
    assert evaluated("runs/offline/best") == evaluated("runs/offline")
    printed = train("train.steps=4", "data.eval=other.jsonl").stdout
    assert "the best step so far (3) is now in" in printed and best_step("runs/offline") == 4
    assert best_step("runs/offline/previous/2") == 3


def test_a_stage_takes_an_earlier_ones_chosen_steps():
    stages = """stages:
      sft: {train: {steps: 6, learning_rate: 0.05}, data: {eval: other.jsonl}}
      judge: {algorithm: {name: reward_model}, train: {checkpoint_every: 1}}
      next:
        model: {adapter: sft@best}
        data: {eval: other.jsonl}
        rewards: [{type: model, name: judge@2}]
        train: {steps: 1}
    """
    Path("all.yaml").write_text(Path("offline.yaml").read_text() + stages)
    refusal = train("train.keep_best=null", config="all.yaml", status=2).stderr
    assert "will not store that step" in refusal
    train("eval.every=1", config="all.yaml")
    losses = curve("runs/all/sft")
    assert curve("runs/all/next")[0] == pytest.approx(min(losses), abs=1e-4) != losses[-1]
    assert "/judge/steps/2-" in ray_rlhf.load_config("runs/all/next/config.yaml").rewards[0].name
    assert train("eval.every=1", config="all.yaml").stdout.count("finished already") == 3
    again = train("eval.every=1", "stages.next.model.adapter=sft", config="all.yaml", status=2)
    assert "model.adapter has other content" in again.stderr


def test_force_lowers_the_learning_rate_and_extends_a_cosine_run():
    train("train.schedule=cosine", "train.steps=2")
    before = load_file("runs/offline/adapter/adapter_model.safetensors")
    changed = ["train.schedule=cosine", "train.steps=4", "train.learning_rate=1e-6"]
    assert "train.resume=force" in train(*changed, status=2).stderr
    train(*changed, "train.resume=force")
    rates = [
        line["learning_rate"] for line in kit.json_lines(Path("runs/offline/metrics.jsonl"))[1:]
    ]
    assert rates == pytest.approx([0.01, 0.005, 0.5e-6, 0.1464e-6], rel=1e-3)
    after = load_file("runs/offline/adapter/adapter_model.safetensors")
    torch.testing.assert_close(after, before, atol=2e-6, rtol=0)
    assert "has finished already" in train(*changed).stdout
