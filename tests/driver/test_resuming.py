"""Runs that are broken off and taken up again, inline."""

import errno
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ray_rlhf
from ray_rlhf.store import output
from tests import kit, tiny
from tests.data.templates import TEMPLATES

ADAPTIVE = "algorithm={name: ppo, kl_target: 0.1, kl_horizon: 20, scale_scores: true, epochs: 1}"
MIXED = "data.train=[prompts.jsonl, {path: rows.jsonl, weight: 2}]"
INTERRUPTING = """
import os, signal
def vowels(responses, trainer_state):
    if trainer_state.global_step == 2 and (name := os.environ.pop("SEND", None)):
        os.kill(os.getpid(), getattr(signal, name))
    return [sum(map(text.count, 'aeiou')) for text in responses]
"""


def train(*overrides, config="tiny.yaml", status=0):
    return kit.command("train", config, "cluster.inline=true", *overrides, status=status)


def contents(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path: path.read_bytes() for path in files}


@pytest.fixture
def run(project):
    """Broken off after step 4, with checkpoints of steps 2 and 4."""
    train("train.steps=4", "train.checkpoint_every=2")
    shutil.move("runs/tiny/adapter", "unbroken")
    return project / "runs/tiny"


def is_unbroken(run):
    steps = [line["step"] for line in kit.json_lines(run / "metrics.jsonl")]
    name = "adapter_model.safetensors"
    same = (run / "adapter" / name).read_bytes() == Path("unbroken", name).read_bytes()
    return same and steps == [0, 1, 2, 3, 4] and len(kit.json_lines(run / "samples.jsonl")) == 32


@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        ("tiny.yaml", [ADAPTIVE, "train.weight_decay=0.1"]),
        ("tiny.yaml", ["rollout.max_staleness=1", "learner.zero_stage=3", "lora=null"]),
        ("tiny.yaml", ["rollout.max_staleness=3", "rollout.workers=0", "model.dtype=bfloat16"]),
        ("tiny.yaml", [*kit.DAPO, MIXED, "rollout.max_staleness=1", "algorithm.entropy_coef=0.1"]),
        ("offline.yaml", ["algorithm.name=kto", "train.batch_size=3"]),
        ("offline.yaml", ["lora.dropout=0.2", "learner.zero_stage=0"]),
        ("offline.yaml", ["algorithm.name=dpo", "train.batch_size=3"]),
        ("offline.yaml", ["algorithm.name=ilql", "learner.zero_stage=1"]),
        ("offline.yaml", ["algorithm.name=reward_model"]),
    ],
)
def test_two_steps_and_two_more_are_four_to_the_bit(project, config, overrides):
    train(*overrides, "train.steps=4", "output_dir=whole", config=config)
    train(*overrides, "train.steps=2", "output_dir=parts", config=config)
    printed = train(*overrides, "train.steps=4", "output_dir=parts", config=config).stdout
    assert "checkpoint of step 2" in printed and "step 2/4" not in printed
    kit.assert_same_run(project / "parts", project / "whole")
    for name in ("tensors.safetensors", "state.json"):  # with the moments and the KL coefficient
        found, wanted = (Path(one, "checkpoints/step-000004", name) for one in ("parts", "whole"))
        assert found.read_bytes() == wanted.read_bytes()
    assert list(project.glob("parts/previous/1/*/*.safetensors"))


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_saves_the_step_that_it_falls_in(project, monkeypatch, request, name):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    Path("mine.py").write_text(INTERRUPTING)
    train("train.steps=5", "output_dir=whole")
    monkeypatch.setenv("SEND", name)
    assert "Step 3 is saved" in train("train.steps=5", status=130).stdout
    assert "checkpoint of step 3" in train("train.steps=5").stdout
    kit.assert_same_run(project / "runs/tiny", project / "whole")


@pytest.mark.parametrize("name", ["tensors.safetensors", "state.json", "manifest.json"])
def test_a_damaged_checkpoint_falls_back_and_is_not_deleted(run, name):
    damaged = run / "checkpoints/step-000004" / name
    damaged.write_bytes(cut := damaged.read_bytes()[:-9])
    printed = train("train.steps=4").stdout
    assert "step-000004 is damaged" in printed and "checkpoint of step 2" in printed
    assert is_unbroken(run)
    assert (run / "checkpoints/damaged-1-step-000004" / name).read_bytes() == cut


def test_a_crash_in_the_midst_of_writing_doubles_no_step(run):
    (run / "checkpoints/step-000004/manifest.json").unlink()
    (run / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes()[:-20])
    assert "damaged" not in train("train.steps=4").stdout
    assert is_unbroken(run)


def test_after_a_write_error_the_only_checkpoint_still_resumes(run):
    shutil.rmtree(run / "checkpoints/step-000004")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    size = (run / "checkpoints/step-000002/tensors.safetensors").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - 1, limits[1]))
    try:
        failed = train("train.steps=4", "train.keep_checkpoints=1", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write to" in failed.stderr and "too large" in failed.stderr
    assert "checkpoint of step 2" in train("train.steps=4", "train.keep_checkpoints=1").stdout
    assert is_unbroken(run)
    assert [path.name for path in run.glob("checkpoints/*")] == ["step-000004"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.learning_rate=0.5", "train.learning_rate was 0.01 and is now 0.5"),
        ("lora.rank=2", "lora.rank was 16"),
        ("rollout.max_staleness=1", "rollout.max_staleness was 0"),
        ("rewards.1={type: function, path: 'mine.py:broken'}", "rewards.1.id was unset"),
        ("data.train=other.jsonl", "data.train has other content"),
        ("model.name=t5", "model.name has other content"),
        ("train.steps=3", "from step 4, as train.steps is 3"),
    ],
)
def test_what_would_change_the_mathematics_is_refused_by_name(run, t5, override, message):
    kit.write_lines(Path("other.jsonl"), [{"prompt": "new"}])
    Path("t5").symlink_to(t5)
    before = contents(run)
    assert message in train("train.steps=6", override, status=2).stderr
    assert contents(run) == before


def test_starting_afresh_moves_the_earlier_run_aside(run):
    train("seed=1", "train.resume=false")
    assert (run / "previous/1/checkpoints/step-000004/manifest.json").exists()


def test_files_may_move_and_a_reward_may_be_fixed(run, project, gpt2):
    shutil.rmtree(run / "checkpoints/step-000004")
    Path("moved").mkdir()
    for name in ("tiny.yaml", "prompts.jsonl", "eval_prompts.jsonl", "mine.py"):
        Path("moved", name).write_text(Path(name).read_text() + "\n")
    free = [f"model.name={shutil.copytree(gpt2, 'moved/model')}", "eval.every=1"]
    judge = "{type: function, path: 'mine.py:vowels', id: judge, eval_only: true}"
    free.append(f"rewards=[{judge}, {{type: function, path: 'moved/mine.py:vowels'}}]")
    printed = train("train.steps=4", "model.dtype=auto", *free, config="moved/tiny.yaml").stdout
    assert "rewards.0.path's mine.py has other content" in printed and is_unbroken(run)


def test_a_newer_format_and_a_run_with_no_sound_checkpoint_are_left_alone(run):
    manifest = run / "checkpoints/step-000004/manifest.json"
    manifest.write_text(json.dumps({"format": 3}))
    assert "has format 3" in train("train.steps=4", status=2).stderr
    for manifest in run.glob("checkpoints/*/manifest.json"):
        manifest.write_text("")
    before = contents(run)
    assert "step-000002 is damaged" in train("train.steps=4", status=2).stderr
    assert contents(run) == before


@pytest.mark.parametrize("origin", ["stored", "as in format 1"])
def test_what_does_not_change_a_finished_run_leaves_it_alone(project, origin):
    Path("mine.py").write_text("import used\n" + Path("mine.py").read_text())
    Path("used.py").write_text("")
    train()
    Path("plot.py").write_text("print()")
    judge = "rewards.1={type: function, path: 'mine.py:rare', eval_only: true}"
    for overrides in [judge], ["train.steps=2"]:
        assert "has finished already" in train(*overrides).stdout
    shutil.rmtree("runs/tiny/checkpoints")
    if origin == "stored":
        Path("used.py").write_text("changed = True")
        assert "path's used.py has other content" in train(status=2).stderr
        assert "has finished already" in train("train.resume=force").stdout
    else:
        Path("runs/tiny/origin.json").unlink()
        assert "has finished already" in train().stdout
    refusal = train("seed=1", status=2).stderr
    assert "seed was 0 and is now 1" in refusal and "train.resume=false" in refusal
    assert "its checkpoints are gone" in train("train.steps=4", status=2).stderr
    assert not Path("runs/tiny/previous").exists()


def test_a_killed_export_and_a_torn_line_are_no_obstacle(project):
    train(config="offline.yaml")
    with Path("runs/offline/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    (leftover := Path("out/.partial-x")).mkdir(parents=True)
    (leftover / "model.safetensors").write_text("cut")
    usual = os.umask(0o022)
    try:
        kit.command("export", "runs/offline", "out")
    finally:
        os.umask(usual)
    assert not leftover.exists() and Path("out/model.safetensors").stat().st_mode & 0o777 == 0o644
    kit.command("report", "runs/offline")
    assert "has finished already" in train(config="offline.yaml").stdout


def test_only_the_runs_own_files_move_to_previous(project, gpt2):
    shutil.copytree(gpt2, "model")
    for more in [], ["train.steps=4"], ["train.resume=false"]:
        train("output_dir=.", "model.name=model", *more, config="offline.yaml")
    assert Path("model/config.json").exists() and not list(project.glob("previous/*/model"))
    assert len(list(project.glob("previous/*/adapter"))) == 2
    refusal = train("output_dir=.", "lora=null", config="offline.yaml", status=2).stderr
    assert "holds a model that is not from a run" in refusal


def test_a_full_disk_is_waited_out(project, monkeypatch):
    """Once the run has begun, the first write to each file finds no room."""
    whole, seen, sync = ray_rlhf.train("offline.yaml", ["output_dir=whole"]), set(), os.fsync

    def full_at_first(descriptor):
        name = Path(f"/proc/self/fd/{descriptor}").readlink()
        if ".incoming" in name.parts and name not in seen:
            seen.add(name)
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", full_at_first)
    monkeypatch.setattr(output, "_RETRY_SECONDS", 0)
    assert "is full; the run waits" in train(config="offline.yaml").stdout
    kit.assert_same_run(project / "runs/offline", whole)


def test_a_pipeline_resumes_within_a_stage(project, monkeypatch):
    Path("mine.py").write_text(INTERRUPTING)
    stages = "stages: {a: {train: {steps: 1}}, b: {model: {adapter: a}, train: {steps: 5}}}"
    Path("all.yaml").write_text(Path("tiny.yaml").read_text() + stages)
    train("output_dir=whole", config="all.yaml")
    monkeypatch.setenv("SEND", "SIGTERM")
    train(config="all.yaml", status=130)
    printed = train(config="all.yaml").stdout
    assert "Stage a has finished already" in printed and "checkpoint of step 3" in printed
    kit.assert_same_run(project / "runs/all/b", project / "whole/b")


def test_a_checkpoint_of_format_1_resumes(tmp_path, monkeypatch):
    """The fixture stays as it was written. `expected` is its adapter after two more steps."""
    monkeypatch.chdir(shutil.copytree(kit.FORMAT_1, tmp_path / "copy"))
    run = ray_rlhf.train("settings.yaml", ["train.steps=4"])
    assert not (run / "previous").exists()
    assert [line["step"] for line in kit.json_lines(run / "metrics.jsonl")] == [1, 2, 3, 4]
    found = load_file(run / "adapter/adapter_model.safetensors")
    torch.testing.assert_close(found, load_file("expected.safetensors"), atol=1e-4, rtol=0)


def test_unset_settings_take_the_runs_values_unless_it_starts_afresh(project):
    own = "seed=4", "rollout.top_k=5", "rewards.0.weight=2", "algorithm.epochs=2"
    train(*own, "output_dir=whole")
    train(*own, "train.steps=1")
    assert "keep the run's values: seed=4" in train().stdout
    kit.assert_same_run(project / "runs/tiny", project / "whole")
    train("train.resume=false", "train.steps=1")
    assert ray_rlhf.load_config("runs/tiny/config.yaml").rollout.top_k is None


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_a_run_whose_rows_tokenise_differently_opens_and_resumes_by_force(project, method):
    def offline(*overrides, status=0):
        return train(f"algorithm.name={method}", *overrides, config="offline.yaml", status=status)

    offline()
    kit.write_lines(Path("rows.jsonl"), [row | {"prompt": "new"} for row in kit.ROWS])
    kit.command("generate", "runs/offline", "the")
    refusal = offline("train.steps=4", status=2).stderr
    assert "tokenised differently" in refusal and "train.resume=force" in refusal
    assert (
        "force"
        not in offline("train.steps=4", "train.resume=force", "lora.rank=2", status=2).stderr
    )
    assert "step 4/4" in offline("train.steps=4", "train.resume=force").stdout
    (line,) = kit.json_lines(Path("runs/offline/forced.jsonl"))
    assert line["step"] == 3 and line["changes"][0].startswith("data.train")
    assert "checkpoint of step 4" in offline("train.steps=5").stdout


def test_a_template_that_prints_the_date_keeps_the_runs_first(project):
    Path("dated.jinja").write_text(TEMPLATES["dated"])
    dated = "model.chat_template=dated.jinja", "data.eval=null"
    train(*dated, "train.steps=1", "data.template_date=2020-02-29")
    assert "checkpoint of step 1" in train(*dated, "train.steps=2").stdout
    last = kit.json_lines(project / "runs/tiny/samples.jsonl")[-1]
    assert tiny.tokenizer().decode(last["prompt_ids"]).startswith("2020-02-29")
    train(*dated, "train.steps=1", "output_dir=new")
    assert ray_rlhf.load_config("new/config.yaml").data.template_date > "2021"
