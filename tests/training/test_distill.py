"""On-policy distillation, from a model in the scorer and from an adapter in the learner."""

from pathlib import Path

import pytest
import torch
import yaml

import ray_rlhf
from tests import kit, tiny

DISTILL = ["cluster.inline=true", "algorithm.name=distill", "rewards=[]", "train.log_samples=16"]


def distill(teacher, *overrides):
    return ray_rlhf.train("tiny.yaml", [*DISTILL, f"algorithm.teacher={teacher}", *overrides])


def logged(run, name, step):
    lines = [line for line in kit.json_lines(run / name) if line["step"] == step]
    return [kit.sample(line["prompt_ids"], line["response_ids"]) for line in lines]


@pytest.mark.parametrize("place", ["scorer", "learner"])
def test_the_gradient_is_that_of_the_reverse_kl(project, gpt2, place):
    if place == "scorer":  # with an embedding that is padded past the vocabulary
        teacher = tiny.plain(tiny.language_model(project / "teacher", "llama", vocab_size=330))
    else:  # it adapts the frozen blocks too
        teacher = tiny.peft_adapter(project / "teacher", gpt2)
    run = distill("teacher", "train.steps=1", "train.learning_rate=1e-9")
    assert ray_rlhf.load_config(run / "config.yaml").algorithm.teacher_in == place

    student = tiny.plain(gpt2, run / "adapter")
    adapter = [one.requires_grad_() for name, one in student.named_parameters() if "lora_" in name]
    samples, held_out = logged(run, "samples.jsonl", 1), logged(run, "eval_samples.jsonl", 0)
    own = kit.plain_logprobs(student, samples)
    gaps = (own - kit.plain_logprobs(teacher, samples)).detach()
    norm = torch.cat([one.flatten() for one in torch.autograd.grad((gaps * own).mean(), adapter)])
    before, step = kit.json_lines(run / "metrics.jsonl")
    assert step["teacher_kl"] == pytest.approx(gaps.mean().item(), abs=1e-4)
    assert step["grad_norm"] == pytest.approx(norm.norm().item(), rel=1e-3)
    held_gaps = kit.plain_logprobs(student, held_out) - kit.plain_logprobs(teacher, held_out)
    assert before["eval/teacher_kl"] == pytest.approx(held_gaps.mean().item(), abs=1e-4)
    assert "reward/mean" not in step and "eval/reward" not in step
    again = ray_rlhf.evaluate(run)
    assert again["eval/teacher_kl"] == pytest.approx(step["eval/teacher_kl"], abs=1e-4)


def test_a_pipeline_distils_an_earlier_stage_with_rewards_added(project):
    stages = {
        "expert": {"train": {"steps": 6}},
        "student": {"algorithm": {"name": "distill", "teacher": "expert"}, "train": {"steps": 8}},
    }
    settings = yaml.safe_load(Path("tiny.yaml").read_text()) | {"stages": stages}
    run = ray_rlhf.train(settings, ["cluster.inline=true", "rewards.0.weight=0.01"])
    first, *_, last = kit.json_lines(run / "metrics.jsonl")
    assert last["eval/teacher_kl"] < 0.7 * first["eval/teacher_kl"] and "reward/mean" in last
    assert "Reverse KL from the teacher" in (run / "report.html").read_text()


def test_a_teacher_may_be_quantised_and_a_sweep_ranks_by_the_reverse_kl(project):
    tiny.language_model(project / "teacher", "llama")
    space = {"algorithm.teacher_quantization": {"choice": ["none", "nf4"]}}
    given = [*DISTILL, "algorithm.teacher=teacher", "train.steps=1"]
    folder = ray_rlhf.sweep({"base": "tiny.yaml", "search": "grid", "space": space}, given)
    kls = {float(row["eval/teacher_kl"]): row for row in kit.csv_rows(folder / "trials.csv")}
    best = ray_rlhf.load_config(folder / "best.yaml").algorithm.teacher_quantization
    assert len(kls) == 2 and kls[min(kls)]["algorithm.teacher_quantization"] == best


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algorithm.teacher=foreign"], "another vocabulary than .*: 20 tokens"),
        (["algorithm.teacher=other", "algorithm.teacher_in=learner"], "not an adapter on"),
        (["algorithm.teacher=./absent"], "algorithm.teacher: .* does not exist"),
        (["algorithm.teacher=other", "algorithm.overlong_tokens=2"], "there are no rewards"),
        (["algorithm.teacher=other", "algorithm.dynamic_sampling=true"], "dynamic_sampling drops"),
        ([], "algorithm.teacher: is required"),
    ],
)
def test_a_wrong_teacher_is_refused_before_any_weights_load(project, overrides, message):
    for name in ("foreign", "other"):
        Path(tiny.language_model(project / name, "gpt2"), "model.safetensors").write_text("broken")
    tiny.tokenizer(size=300).save_pretrained("foreign")
    with pytest.raises(ray_rlhf.InputError, match=message):
        ray_rlhf.train("tiny.yaml", [*DISTILL, *overrides])
    assert not Path("runs").exists()
