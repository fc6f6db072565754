"""The user's own algorithm, from a file or from memory. The files are the manual's examples."""

from pathlib import Path

import pytest
import torch

import ray_rlhf
from tests import kit

INLINE = "cluster.inline=true"
WRONG = """
import collections
class Plain: ...
class Empty(ray_rlhf.Algorithm): ...
class NoLoss(ray_rlhf.OfflineAlgorithm): ...
class Old(BestOf):
    def loss(self, logprobs, values, targets): ...
class Unknown(Hinge):
    trains_on = "pears"
class Valued(BestOf):
    needs_critic = True
class Scalar(BestOf):
    def loss(self, outputs, targets):
        return outputs.logprobs.mean()
class Constant(BestOf):
    def loss(self, outputs, targets):
        return targets.advantages
class Raises(BestOf):
    def advantages(self, experience):
        return 1 / 0
class Mean(BestOf):
    def aggregation(self):
        return "mean"
class InPlace(ray_rlhf.Algorithm):
    baseline, counts = torch.zeros((), dtype=float), collections.defaultdict(int)
    def advantages(self, experience):
        self.counts[str(len(self.counts))] += 1
        self.kl_coef *= 2
        self.baseline.lerp_(experience.scores.mean(), 0.5)
        return (experience.scores - self.baseline) / len(self.counts)
    def loss(self, outputs, targets):
        return ray_rlhf.Loss(super().loss(outputs, targets).total, {"own": outputs.logprobs})
class Grouped(BestOf):
    def advantages(self, experience):
        return experience.scores.view(-1, experience.group_size)
"""


@pytest.fixture(autouse=True)
def _examples(project):
    code = kit.documented_code("contributing") + kit.documented_code("extending") + WRONG
    Path("own.py").write_text(code)


def custom(name, more=""):
    return f"algorithm={{name: custom, path: 'own.py:{name}', {more}}}"


def test_the_contributing_pages_algorithm_learns_and_is_swept_by_its_args():
    space = {"algorithm.args.keep": {"choice": [1, 4]}}
    base = ray_rlhf.load_config("tiny.yaml", [INLINE, custom("BestOf"), "train.steps=8"])
    folder = ray_rlhf.sweep({"base": base, "search": "grid", "space": space})
    assert ray_rlhf.load_config(folder / "best.yaml").algorithm.args == {"keep": 1}
    first, *_, last = kit.json_lines(folder / "trials/001/metrics.jsonl")
    assert last["eval/reward"] > first["eval/reward"] + 1
    Path("own.py").unlink()
    assert kit.command("generate", folder / "trials/001", "the film").stdout.strip()


@pytest.mark.parametrize(
    "algorithm", [custom("Reinforce", "args: {decay: 0.5}"), custom("InPlace")]
)
def test_an_algorithms_attributes_are_resumed_and_reach_no_other_run(algorithm):
    given = [INLINE, algorithm]
    whole = ray_rlhf.train("tiny.yaml", [*given, "output_dir=whole"])
    ray_rlhf.train("tiny.yaml", [*given, "train.steps=2"])
    kit.assert_same_run(ray_rlhf.train("tiny.yaml", given), whole)


def test_a_forced_kl_coefficient_takes_effect():
    ray_rlhf.train("tiny.yaml", [INLINE, custom("BestOf"), "train.steps=1"])
    given = [INLINE, custom("BestOf", "kl_coef: 0"), "train.steps=2", "train.resume=force"]
    last = kit.json_lines(ray_rlhf.train("tiny.yaml", given) / "metrics.jsonl")[-1]
    assert last["kl/coef"] == 0 and "loss/kl" not in last


def test_a_sweep_ranks_by_an_algorithms_own_metric_and_fails_at_once_without_it():
    space = {"algorithm.path": {"choice": ["own.py:BestOf", "own.py:InPlace"]}}
    base = ray_rlhf.load_config("tiny.yaml", [INLINE, custom("BestOf")])
    folder = ray_rlhf.sweep({"base": base, "search": "grid", "space": space, "metric": "own"})
    rows = kit.csv_rows(folder / "trials.csv")
    assert {(row["status"], row["steps"]) for row in rows} == {("failed", "0"), ("finished", "3")}


def test_a_class_in_memory_that_copies_its_tensors_equals_grpo():
    class Meddling(ray_rlhf.Algorithm):
        needs_logprobs, needs_entropy = False, True

        def __init__(self, settings, floor):
            super().__init__(settings)
            self.floor = torch.tensor(floor)

        def advantages(self, experience):
            experience.reference.zero_()
            groups = experience.scores.view(-1, experience.group_size)
            centred = groups - groups.mean(1, keepdim=True)
            return (centred / (groups.std(1, keepdim=True) + self.floor)).flatten()

        def loss(self, outputs, targets):
            copy = {k: v.clone() if torch.is_tensor(v) else v for k, v in vars(targets).items()}
            total = super().loss(outputs, ray_rlhf.Targets(**copy)).total
            return ray_rlhf.Loss(total, {"own/entropy": outputs.entropy})

    expected = ray_rlhf.train("tiny.yaml", [INLINE, "output_dir=grpo"])
    run = ray_rlhf.train("tiny.yaml", [INLINE, "algorithm.args.floor=1e-4"], algorithm=Meddling)
    kit.assert_same_run(run, expected, within=1e-5)
    found, wanted = (kit.json_lines(one / "metrics.jsonl")[-1] for one in (run, expected))
    assert found["kl/mean"] == pytest.approx(wanted["kl/mean"], abs=1e-4) != 0
    assert found["own/entropy"] > 1


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_the_example_with_a_critic_equals_our_ppo(critic):
    code = (Path(__file__).parents[2] / "examples/ppo_with_critic.py").read_text()
    Path("own.py").write_text(code.replace('"shared"', repr(critic)))
    same = ["algorithm.epochs=2", "algorithm.minibatch_size=8", "data.eval=null", INLINE]
    ours = ["algorithm.name=ppo", f"algorithm.critic={critic}", "output_dir=ppo"]
    expected = ray_rlhf.train("tiny.yaml", [*ours, *same, "train.steps=2"])
    ray_rlhf.train("tiny.yaml", [custom("PPO"), *same, "train.steps=1"])
    run = ray_rlhf.train("tiny.yaml", [custom("PPO"), *same, "train.steps=2"])
    assert (expected / "adapter/heads.safetensors").exists()
    kit.assert_same_run(run, expected)


def test_an_offline_algorithm_trains_and_is_evaluated_again():
    run = ray_rlhf.train("offline.yaml", [custom("Hinge")])
    first, *_, last = kit.json_lines(run / "metrics.jsonl")
    assert last["eval/loss"] < first["eval/loss"] == pytest.approx(1)
    assert f" {last['eval/loss']:.4f}" in kit.command("eval", run).stdout


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (custom("Plain"), "should be a subclass of ray_rlhf.Algorithm"),
        (custom("Empty"), "Empty lacks the method `advantages`"),
        (custom("NoLoss"), "NoLoss lacks the method `loss`"),
        (custom("Old"), r"Old.loss cannot be called with \(self, outputs, targets\)"),
        (custom("Unknown"), "trains_on should be one of"),
        (custom("Valued"), "needs_critic should be 'shared', 'separate' or None"),
        (custom("BestOf", "trains_on: prompts, critic: shared"), "needs_critic is None"),
        (custom("Bestof"), "did you mean 'BestOf'"),
        (custom("BestOf", "args: {kept: 2}"), "no 'kept'; did you mean 'keep'"),
        (custom("Hinge", "kl_coef: 1"), "unknown setting 'kl_coef'"),
        ("algorithm.name=custom", "algorithm.path: is required"),
    ],
)
def test_a_wrong_class_is_refused_by_name_before_the_run_starts(algorithm, message):
    with pytest.raises(ray_rlhf.InputError, match=message):
        ray_rlhf.train("offline.yaml", [algorithm, "rewards=[{type: math}]"])
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Scalar", "loss should be a tensor with a value for each"),
        ("Grouped", r"not \[4, 4\]"),
        ("Constant", "has no gradient"),
        ("Raises", r"Raises.advantages raised:\nTraceback.*\n.*own.py.*\n.*1 / 0"),
        ("Mean", "aggregation should return one of"),
    ],
)
def test_a_mistake_in_a_method_is_a_plain_error(name, message):
    with pytest.raises(ray_rlhf.RunError, match=message):
        ray_rlhf.train("tiny.yaml", [INLINE, custom(name)])
