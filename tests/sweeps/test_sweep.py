import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import transformers as hf
import yaml

import ray_rlhf
from ray_rlhf.data.split import split_rows
from ray_rlhf.planning.plan import make_plan
from ray_rlhf.sweeps.checks import rankable
from ray_rlhf.sweeps.folder import SweepFolder
from ray_rlhf.sweeps.settings import load_sweep
from tests import kit

RATES = {"train.learning_rate": [0.01, 1e-6, 0.02]}


def grid(space, base="tiny.yaml", **more):
    settings = {"cluster.inline": True} | more.pop("settings", {})
    choices = {dotted: {"choice": values} for dotted, values in space.items()}
    fixed = {"base": base, "settings": settings, "search": "grid", "scheduler": "none"}
    return fixed | {"space": choices} | more


def rows(folder):
    return kit.csv_rows(folder / "trials.csv")


def alone(trial):
    """What `train` makes of a trial's settings."""
    return ray_rlhf.train(trial / "config.yaml", [f"output_dir=alone/{trial.name}"])


@pytest.mark.parametrize(
    ("base", "settings", "space"),
    [
        ("tiny.yaml", {}, {"model.num_layers_unfrozen": [-1, 1], "rollout.max_new_tokens": [4, 3]}),
        ("tiny.yaml", {"algorithm.name": "ppo"}, {"lora": [None, {"rank": 2}, {"rank": 3}]}),
        ("offline.yaml", {}, {"algorithm.name": ["reward_model", "dpo", "ilql", "sft"]}),
        ("offline.yaml", {"algorithm.name": "reward_model"}, {"lora.rank": [1, 2]}),
        ("offline.yaml", {}, {"learner.zero_stage": [2, 3, 0]}),
        ("offline.yaml", {"data.system_prompt": "be"}, {"model.headers.user": ["a ", "the "]}),
    ],
)
def test_a_warm_trial_equals_train(project, base, settings, space):
    folder = ray_rlhf.sweep(
        grid(space, base, settings=settings | {"train.steps": 2}, batch_trials=1)
    )
    assert {row["status"] for row in rows(folder)} == {"finished"}
    for trial in sorted(folder.glob("trials/*"))[1:]:
        kit.assert_same_run(trial, alone(trial), within=kit.CACHED * (base == "offline.yaml"))


def test_a_continued_adapter_starts_afresh_in_each_trial(project):
    settings = {"model.adapter": str(ray_rlhf.train("offline.yaml"))}
    settings |= {"algorithm.continue_adapter": True}
    folder = ray_rlhf.sweep(grid(RATES, "offline.yaml", settings=settings))
    kit.assert_same_run(folder / "trials/003", alone(folder / "trials/003"), within=kit.CACHED)


def test_models_and_data_load_once(project, monkeypatch):
    judge = ray_rlhf.train("offline.yaml", ["algorithm.name=reward_model"])
    loaded, load = [], hf.PreTrainedModel.from_pretrained.__func__

    def counted(cls, *arguments, **options):
        loaded.append(cls.__name__)
        return load(cls, *arguments, **options)

    def vowels(responses):
        Path("prompts.jsonl").write_text("no longer rows")
        return [text.count("a") for text in responses]

    monkeypatch.setattr(hf.PreTrainedModel, "from_pretrained", classmethod(counted))
    sweep = grid({"model.num_layers_unfrozen": [1, 2], "lora.rank": [1, 2]})
    folder = ray_rlhf.sweep(sweep, rewards=[vowels, {"type": "model", "name": str(judge)}])
    assert [row["status"] for row in rows(folder)] == ["finished"] * 4
    assert sorted(loaded) == ["GPT2ForSequenceClassification", "GPT2LMHeadModel"]


def test_the_command_ranks_the_trials_and_its_best_settings_train(project):
    Path("sweeps").mkdir()
    sweep = grid(RATES | {"lora.alpha": [8, 16]}, "../tiny.yaml")
    Path("sweeps/mine.yaml").write_text(yaml.safe_dump(sweep))
    printed = kit.command("sweep", "sweeps/mine.yaml", "lora.alpha=64", "train.steps=4").stdout
    folder = project / "runs/mine"
    best = max(rows(folder), key=lambda row: float(row["eval/reward"]))
    trial = folder / "trials" / best["trial"]
    assert len(rows(folder)) == 3 and f"The best is trial {trial.name}" in printed
    last = kit.json_lines(trial / "metrics.jsonl")[-1]
    for column, name in {"stderr": "eval/stderr", "kl": "eval/kl", "steps": "step"}.items():
        assert float(best[column]) == last[name]
    assert best["trainable_parameters"] == "16384"
    assert "output_dir" not in yaml.safe_load((folder / "best.yaml").read_text())
    kit.assert_same_run(ray_rlhf.train(folder / "best.yaml"), trial)
    scored = json.loads(kit.command("eval", trial, "--json").stdout)
    assert scored["eval/reward"] == last["eval/reward"]


def test_the_tables_show_the_baseline_and_a_hidden_change_of_learning_rate(project, capsys):
    settings = {"train.learning_rate": "auto", "train.steps": 1, "lora.scaling": "rsqrt"}
    folder = ray_rlhf.sweep(grid({"lora.rank": [1, 4]}, settings=settings))
    printed, page = capsys.readouterr().out, (folder / "report.html").read_text()
    assert [row["trial"] for row in rows(folder)] == ["001", "002"]
    assert list(rows(folder)[0])[9:] == [
        *("cause", "baseline", "baseline_stderr", "auto:train.learning_rate")
    ]
    _, trials = SweepFolder(str(folder)).read()
    for row, trial in zip(rows(folder), trials, strict=True):
        run = folder / "trials" / trial.name
        rate = ray_rlhf.load_config(run / "config.yaml").train.learning_rate
        before = kit.json_lines(run / "metrics.jsonl")[0]["eval/reward"]
        assert (float(row["auto:train.learning_rate"]), float(row["baseline"])) == (rate, before)
        assert f" {rate} " in printed and f"<td>{rate}</td>" in page
        lines = kit.json_lines(run / "eval_scores.jsonl")
        assert trial.details.scores == {one["step"]: one["scores"]["eval/reward"] for one in lines}
    assert re.search(rf"baseline +{before:.3f}", printed) and "<td>baseline</td>" in page


def test_a_sweep_gives_each_warning_once_and_shows_no_secret(project, capsys):
    Path("flat.py").write_text("def flat(responses, api_key): return [0] * len(responses)")
    settings = {"rewards.0.path": "flat.py:flat", "train.steps": 10, "train.batch_size": 4}
    sweep = grid(
        {"rewards.0.args.api_key": ["hunter2-one", "hunter2-two"]},
        settings=settings,
        metric="eval/length",
    )
    folder = ray_rlhf.sweep(sweep)
    printed, page = capsys.readouterr().out, (folder / "report.html").read_text()
    assert printed.count("have equal rewards") == page.count("have equal rewards") == 1
    assert "Also in sweep/002." in page and ray_rlhf.sweep(sweep) == folder
    with pytest.raises(ray_rlhf.InputError, match="api_key has changed") as refusal:
        ray_rlhf.sweep(sweep, ["space.rewards.0.args.api_key={choice: [hunter2-one, x]}"])
    assert "hunter2" not in printed + page + str(rows(folder)) + str(refusal.value)
    assert {(folder / n).stat().st_mode & 0o77 for n in ("sweep.json", "best.yaml")} == {0}


def test_every_trial_meets_the_same_prompts_and_random_numbers(project):
    space = {"seed": [1, 2], "rollout.temperature": [0.5, 2.0]}
    folder = ray_rlhf.sweep(grid(space, settings={"data.eval_fraction": 0.5, "train.steps": 1}))
    trials = sorted(folder.glob("trials/*"))
    before = [kit.json_lines(trial / "eval_samples.jsonl")[:2] for trial in trials]
    assert before == [before[0]] * 4
    assert len({(trial / "samples.jsonl").read_text() for trial in trials}) == 4


@pytest.mark.parametrize(
    ("base", "metric", "error", "choose"),
    [("tiny.yaml", "reward", "stderr", max), ("offline.yaml", "loss", "loss_stderr", min)],
)
def test_a_sweep_ranks_by_a_named_held_out_set(project, base, metric, error, choose):
    settings = {"data.eval": None, "data.eval_sets.b": "eval_rows.jsonl", "train.steps": 1}
    space, metric = {"train.learning_rate": [1e-6, 0.02]}, f"eval/b/{metric}"
    folder = ray_rlhf.sweep(sweep := grid(space, base, settings=settings, metric=metric))
    best = choose(rows(folder), key=lambda row: float(row[metric]))
    rate = ray_rlhf.load_config(folder / "best.yaml").train.learning_rate
    last = kit.json_lines(folder / "trials" / best["trial"] / "metrics.jsonl")[-1]
    assert float(best["train.learning_rate"]) == rate
    assert float(best["stderr"]) == last[f"eval/b/{error}"] and best["baseline"]
    assert f"<small>{metric}</small>" in (folder / "report.html").read_text()
    kit.write_lines(project / "fewer.jsonl", kit.EVAL_ROWS[1:])
    with pytest.raises(ray_rlhf.InputError, match=r"data\.eval_sets\.b has other content"):
        ray_rlhf.sweep(sweep, ["data.eval_sets.b=fewer.jsonl"])


def test_a_failed_evaluation_does_not_stop_a_trial_for_good(project):
    Path("flaky.py").write_text(
        "import os\n"
        "def judge(responses, trainer_state):\n"
        "    assert not (trainer_state.global_step == 1 and os.path.exists('down'))\n"
        "    return [len(text) for text in responses]\n"
    )
    settings = {"rewards": [{"type": "function", "path": "flaky.py:judge"}], "eval.every": 1}
    sweep = grid({"lora.rank": [1]}, "offline.yaml", scheduler="asha", settings=settings)
    Path("down").touch()
    with pytest.raises(ray_rlhf.RunError, match="no trial can win"):
        ray_rlhf.sweep(sweep)
    Path("down").unlink()
    (row,) = rows(ray_rlhf.sweep(sweep))
    assert (row["status"], row["steps"]) == ("finished", "3")


def test_a_trial_above_max_kl_cannot_win(project):
    folder = ray_rlhf.sweep(grid(RATES, max_kl=0.01))
    assert [row["status"] for row in rows(folder)] == ["over max_kl", "finished", "over max_kl"]
    assert ray_rlhf.load_config(folder / "best.yaml").train.learning_rate == 1e-6


def test_a_stopped_trial_is_a_run_that_train_can_complete(project):
    sweep = grid(RATES, "offline.yaml", scheduler="asha", min_steps=2)
    folder = ray_rlhf.sweep(sweep, ["eval.every=1", "eval.max_rows=1"])  # so that any lead counts
    ended = [(row["status"], row["steps"]) for row in rows(folder)]
    assert ended == [("finished", "3"), ("stopped", "2"), ("finished", "3")]
    kit.command("generate", trial := folder / "trials/002", "the")
    kit.assert_same_run(ray_rlhf.train(trial / "config.yaml"), alone(trial), within=kit.CACHED)


def test_faults_are_recorded_and_the_sweep_goes_on(project):
    Path("greedy.py").write_text(
        "import torch\n"
        "def reward(responses, size):\n"
        "    torch.empty(size)\n"
        "    return [len(text) for text in responses]\n"
    )
    space = {"rewards.0.args.size": [2**60, 1], "train.learning_rate": [1e30, 0.01]}
    folder = ray_rlhf.sweep(
        grid(space, settings={"rewards.0.path": "greedy.py:reward"}, metric="eval/length")
    )
    assert [row["status"] for row in rows(folder)] == ["failed"] * 3 + ["finished"]
    assert "allocate" in rows(folder)[0]["cause"] and "not finite" in rows(folder)[2]["cause"]
    kit.assert_same_run(folder / "trials/004", alone(folder / "trials/004"))


def test_with_no_winner_it_says_so_and_a_fixed_sweep_starts_again(project):
    sweep = grid({"lora.rank": [1, 2]})
    with pytest.raises(ray_rlhf.RunError, match="no trial can win"):
        ray_rlhf.sweep(sweep, ["rewards.0.path=mine.py:broken"])
    assert not Path("runs/sweep/best.yaml").exists()
    assert [row["status"] for row in rows(ray_rlhf.sweep(sweep))] == ["finished"] * 2


def test_showing_a_finished_sweep_again_changes_none_of_its_settings(project, capsys):
    given = grid({"lora.rank": [1]}), ["train.steps=1"]
    best = ray_rlhf.sweep(*given) / "best.yaml"
    before = best.read_text()
    ray_rlhf.sweep(*given)
    assert best.read_text() == before
    assert "Unset settings" not in "".join(capsys.readouterr())


def test_an_impossible_combination_fails_alone(project):
    folder = ray_rlhf.sweep(
        grid({"train.batch_size": [4, 6], "rollout.samples_per_prompt": [2, 4]})
    )
    assert [row["status"] for row in rows(folder)] == ["finished"] * 3 + ["failed"]
    assert "should be a multiple" in rows(folder)[3]["cause"]


def test_an_interrupted_sweep_ends_as_an_unbroken_one(project):
    calls = []

    def vowels(responses, trainer_state):
        calls.append(trainer_state.global_step)
        if len(calls) == 6:
            os.kill(os.getpid(), signal.SIGTERM)
        return [sum(map(text.count, "aeiou")) for text in responses]

    sweep = grid({}, search="optuna", trials=7, scheduler="asha", metric="reward/mean")
    sweep["space"] = {"train.learning_rate": {"loguniform": [1e-3, 0.1]}}
    settings = ["data.eval=null", "eval.every=2", "train.steps=4"]
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ray_rlhf.sweep(sweep, settings, rewards=vowels)
    finally:
        signal.signal(signal.SIGTERM, before)
    resumed = rows(ray_rlhf.sweep(sweep, settings, rewards=vowels))
    assert len(calls) == sum(int(row["steps"]) for row in resumed)
    unbroken = rows(ray_rlhf.sweep(sweep, [*settings, "output_dir=whole"], rewards=vowels))
    assert [row | {"seconds": ""} for row in resumed] == [r | {"seconds": ""} for r in unbroken]


def test_a_sweep_grows_but_refuses_other_settings_and_loses_nothing(project):
    sweep = grid(RATES, "offline.yaml", search="random", trials=1)
    records = ray_rlhf.sweep(sweep) / "sweep.json"
    stored = records.read_bytes()
    for change in ("lora.rank=5", "train.steps=4", "eval.max_rows=2", "mode=max"):
        with pytest.raises(ray_rlhf.InputError, match=f"cannot resume.*{change.split('=')[0]}"):
            ray_rlhf.sweep(sweep, [change])
    assert records.read_bytes() == stored
    grown = rows(ray_rlhf.sweep(sweep, ["trials=50"]))
    assert sorted(float(row["train.learning_rate"]) for row in grown) == [1e-6, 0.01, 0.02]
    for text, message in ((stored[:40], "is damaged"), (b'{"format": 3}', "upgrade")):
        records.write_bytes(text)
        with pytest.raises(ray_rlhf.InputError, match=message):
            ray_rlhf.sweep(sweep)


def test_a_trial_that_met_an_outage_is_tried_again_under_the_same_judge(project):
    Path("remote.py").write_text(
        "import os\n"
        "def judge(responses):\n"
        "    assert not os.path.exists('down')\n"
        "    return [len(text) for text in responses]\n"
    )
    rewards = [{"type": "function", "path": "remote.py:judge"}]
    sweep = grid(RATES, "offline.yaml", search="random", settings={"rewards": rewards})
    ray_rlhf.sweep(sweep, ["trials=1"])
    Path("down").touch()
    assert [row["status"] for row in rows(ray_rlhf.sweep(sweep))] == ["finished", *["failed"] * 2]
    Path("down").unlink()
    with pytest.raises(ray_rlhf.InputError, match=r"rewards\.0\.weight was 1\.0"):
        ray_rlhf.sweep(sweep, ["rewards.0.weight=2"])
    assert [row["status"] for row in rows(ray_rlhf.sweep(sweep))] == ["finished"] * 3


def test_nested_settings_add_to_the_base_and_an_override_beats_the_space(project):
    sweep = grid({"lora.rank": [1, 2], "seed": [1]}, settings={"train": {"steps": 7}})
    loaded = load_sweep(sweep, ["lora=null"])
    config = loaded.config({"seed": 1})
    assert (config.train.steps, config.train.batch_size, config.lora) == (7, 16, None)
    assert list(loaded.settings.space) == ["seed"]


def test_a_sweep_of_format_1_is_continued(tmp_path, monkeypatch):
    """Its records hold fingerprints of the model, the data and the held-out rows."""
    monkeypatch.chdir(shutil.copytree(kit.FORMAT_1, tmp_path / "copy"))
    shutil.copytree(Path(__file__).with_name("format_1"), ".", dirs_exist_ok=True)
    before = json.loads(Path("sweep/sweep.json").read_text())["trials"]
    ray_rlhf.sweep("sweep.yaml", ["trials=2"])
    first, second = json.loads(Path("sweep/sweep.json").read_text())["trials"]
    assert [first] == before and second["status"] == "finished"


def test_a_sweep_lives_in_s3(project, s3):
    sweep = grid({"lora.rank": [1, 2]}, "offline.yaml", output_dir=f"{s3}/sweep")
    ray_rlhf.sweep(sweep, ["search=random", "trials=1"])
    copy = kit.download(ray_rlhf.sweep(sweep), project / "copy")
    assert [row["status"] for row in rows(copy)] == ["finished"] * 2
    assert len(list(copy.glob("trials/*/adapter/adapter_config.json"))) == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("space.lora.rnak={choice: [1]}", "did you mean 'rank'"),
        ("space.lora.rank={choice: [1, 0]}", "space.lora.rank: no trial can have 0"),
        ("space.lora.rank={uniform: [1, 8]}", "valid integer"),
        ("space.lora.rank={choice: []}", r"space.lora.rank: the range \[\] is empty"),
        ("space.lora.rank={randint: [2, 2]}", "is empty"),
        ("space.lora.rank={choice: [2, 2]}", "twice"),
        ("space.lora.rank=[1, 2]", "should be {choice"),
        ("space.lora.rank={chioce: [1]}", "did you mean 'choice'"),
        ("space.lora.alpha={loguniform: [0, 1]}", "above 0"),
        ("space.lora.alpha={uniform: [1]}", r"should be \[low, high\]"),
        ("space.model.num_layers_unfrozen={choice: [99, 1]}", "no trial can have 99"),
        ("space.lora.targets={choice: [all, [nothing]]}", "nothing"),
        ("space.eval.max_rows={choice: [1, 2]}", "the same in all trials"),
        ("space.data.eval_sets.b={choice: [a.csv]}", "the same in all trials"),
        ("metric=eval/pass@k", "cannot rank by eval/pass@k"),
        ("settings={train.keep_best: null, train.patience: 2}", "train.patience needs"),
        ("trails=3", "did you mean 'trials'"),
        ("data=3", "data: should be a group"),
        ("train.learning_rate=1", "no setting left to search"),
        ("search=grid", "a grid cannot hold a continuous range"),
        ("metric=eval/rewrad", "did you mean 'eval/reward'"),
        ("metric=eval/loss", "cannot rank by eval/loss"),
        ("data.eval=null", "needs data.eval"),
        ("base=none.yaml", "there is no config file"),
        ("base=pipeline_sentiment", "is a pipeline"),
        ("output_dir=.", "holds a best.yaml that is not from a sweep"),
    ],
)
def test_bad_input_is_refused_before_any_trial(project, override, message):
    Path("best.yaml").write_text("base: tiny.yaml\nspace: {train.learning_rate: {uniform: [1, 2]}}")
    assert re.search(message, kit.command("sweep", "best.yaml", override, status=2).stderr)
    assert not list(project.rglob("trials"))


@pytest.mark.parametrize("method", ["grpo", "sft", "dpo", "reward_model"])
def test_a_run_reports_every_metric_that_a_sweep_accepts(project, method):
    base = "tiny.yaml" if method == "grpo" else "offline.yaml"
    given = [f"algorithm.name={method}", "train.steps=1", "cluster.inline=true"]
    run = ray_rlhf.train(
        base, [*given, "data.eval_sets.b=eval_rows.jsonl", "eval.samples_per_prompt=2"]
    )
    config = ray_rlhf.load_config(run / "config.yaml")
    accepted = rankable(make_plan(config, split_rows(config), project / "tokens"))
    assert set(accepted) <= kit.json_lines(run / "metrics.jsonl")[-1].keys()


def test_a_forced_sweep_runs_its_new_space_and_gives_the_winners_own_settings(project):
    def forced(space, *overrides):
        sweep = grid(space, "offline.yaml", settings={"train.steps": 1})
        return ray_rlhf.sweep(sweep, ["train.resume=force", *overrides])

    forced({"lora.rank": [1, 2]})
    folder = forced({"lora.rank": [2, 3]})
    assert [row["lora.rank"] for row in rows(folder)] == ["1", "2", "3"]
    for _ in range(2):
        forced({"lora.alpha": [24]}, "train.learning_rate=1e-7")
        best = ray_rlhf.load_config(folder / "best.yaml")
        assert (best.train.learning_rate, best.lora.alpha, best.train.resume) == (0.01, 12, True)
    found = [(row["lora.rank"], row["lora.alpha"]) for row in rows(folder)]
    assert found == [("1", ""), ("2", ""), ("3", ""), ("", "24")]
    kit.command("report", folder)


def test_a_sweep_asked_to_start_again_does_not_pass_off_its_old_results(project):
    given = grid({"lora.rank": [1]}), ["train.steps=1", "train.resume=false"]
    folder = ray_rlhf.sweep(*given)
    assert ray_rlhf.load_config(folder / "best.yaml").train.resume is True
    before = (folder / "sweep.json").read_bytes()
    with pytest.raises(ray_rlhf.InputError, match="To start again, choose another output_dir"):
        ray_rlhf.sweep(*given)
    assert (folder / "sweep.json").read_bytes() == before


def test_not_even_force_adds_a_rewards_weight_to_the_space(project):
    ray_rlhf.sweep(grid({"lora.rank": [1]}), ["train.steps=1"])
    with pytest.raises(ray_rlhf.InputError, match="would not compare"):
        ray_rlhf.sweep(grid({"rewards.0.weight": [1, 2]}), ["train.steps=1", "train.resume=force"])
