from pathlib import Path

import pytest

import ray_rlhf
from tests import kit

FILE = """
class Stops:
    def __init__(self, at):
        self.at = at
    def on_step(self, step, metrics):
        return "stop" if step == self.at else None
class Fails:
    def on_step(self, step, metrics):
        return 1 / (step - 2)
class Misspelt:
    def on_evaluate(self, step, metrics): ...
class Short:
    def on_step(self, step): ...
def function(step, metrics): ...
"""


class Records(ray_rlhf.Callback):
    def __init__(self):
        self.calls = []

    def on_step(self, step, metrics):
        self.calls.append(("step", step))
        metrics.clear()

    def on_eval(self, step, metrics):
        self.calls.append(("eval", step, metrics["eval/loss"]))

    def on_end(self, run):
        self.calls.append(("end", (run / "adapter").is_dir()))


@pytest.fixture(autouse=True)
def _file(project):
    Path("hooks.py").write_text(FILE + kit.documented_code("extending"))


def test_an_object_sees_each_step_and_evaluation_and_the_result():
    seen = Records()
    run = ray_rlhf.train("offline.yaml", ["train.steps=2"], callbacks=[seen])
    first, _, last = (line.get("eval/loss") for line in kit.json_lines(run / "metrics.jsonl"))
    steps = [("eval", 0, first), ("step", 1), ("step", 2), ("eval", 2, last)]
    assert seen.calls == [*steps, ("end", True)]
    assert ray_rlhf.load_config(run / "config.yaml").callbacks == []


def test_stop_gives_that_steps_result_and_a_finished_run():
    stops = "callbacks=[{path: 'hooks.py:Stops', args: {at: 2}}]"
    assert "stopped the run after step 2" in kit.command("train", "offline.yaml", stops).stdout
    two = ray_rlhf.train("offline.yaml", ["train.steps=2", "output_dir=two"])
    kit.assert_same_run(Path("runs/offline"), two)
    found, wanted = (kit.json_lines(one / "metrics.jsonl") for one in (Path("runs/offline"), two))
    assert found[-1]["eval/loss"] == wanted[-1]["eval/loss"]
    assert "stopped it at step 2" in kit.command("train", "offline.yaml", stops).stdout
    assert "checkpoint of step 2" in kit.command("train", "offline.yaml").stdout


def test_a_class_stops_each_trial_of_a_sweep():
    given = ["cluster.inline=true", "callbacks.0.path=hooks.py:StopAt"]
    given += ["scheduler=none", "callbacks.0.args.reward=99"]
    sweep = {"base": "tiny.yaml", "search": "grid", "space": {"seed": {"choice": [1, 2]}}}

    class Later(ray_rlhf.Callback):
        def on_step(self, step, metrics):
            return "stop"

    folder = ray_rlhf.sweep(sweep, given, callbacks=Later)
    rows = kit.csv_rows(folder / "trials.csv")
    assert [(row["status"], row["steps"]) for row in rows] == [("finished", "1")] * 2


def test_a_stopped_stage_goes_on_without_its_callbacks():
    pipeline = ray_rlhf.load_config("offline.yaml").model_dump() | {"stages": {"only": {}}}
    stops = ["callbacks=[{path: 'hooks.py:Stops', args: {at: 1}}]"]
    for overrides, last in (stops, 1), (stops, 1), ([], 3):
        run = ray_rlhf.train(pipeline, overrides)
        assert kit.json_lines(run / "metrics.jsonl")[-1]["step"] == last


def test_an_exception_shows_the_users_traceback_after_saving():
    failed = kit.command("train", "offline.yaml", "callbacks=hooks.py:Fails", status=1)
    assert "the callback Fails raised" in failed.stderr and "1 / (step - 2)" in failed.stderr
    assert "Step 2 is saved" in failed.stdout
    assert "checkpoint of step 2" in kit.command("train", "offline.yaml").stdout


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("hooks.py:Misspelt", "on_evaluate would never be called; did you mean 'on_eval'"),
        ("hooks.py:Short", "Short.on_step cannot be called"),
        ("hooks.py:Stops", "missing a required argument: 'at'"),
        ("hooks.py:function", "has none of the methods"),
        ("absent.py:Stops", "absent.py does not exist"),
    ],
)
def test_a_wrong_callback_is_refused_before_the_run_starts(path, message):
    with pytest.raises(ray_rlhf.InputError, match=message):
        ray_rlhf.train("offline.yaml", callbacks=[path])
    assert not Path("runs").exists()
