"""Runs on one Ray, which these tests share."""

import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

import ray_rlhf
from ray_rlhf.cluster.session import private_ray
from tests import kit, tiny

PLAIN_PEFT = """
import sys, peft, torch, transformers as hf
base = hf.AutoModelForCausalLM.from_pretrained(sys.argv[1])
model = peft.PeftModel.from_pretrained(base, sys.argv[2])
inputs = hf.AutoTokenizer.from_pretrained(sys.argv[2])(sys.argv[3], return_tensors="pt")
ids = torch.cat([inputs.input_ids[0], torch.tensor([int(token) for token in sys.argv[4:]])])
logprobs = model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
print(logprobs[-len(sys.argv[4:]):].sum().item())
"""


@pytest.fixture(scope="module", autouse=True)
def shared_ray():
    with private_ray(cpus=5):
        yield


@pytest.fixture(autouse=True)
def every_cpu_comes_back():
    yield
    import ray

    deadline = time.monotonic() + 60
    while ray.available_resources().get("CPU") != 5:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_ray_gives_the_inline_adapter_and_plain_peft_loads_it(project, gpt2, tmp_path):
    judge = tiny.classifier(tmp_path / "judge", tiny.tokenizer(), num_labels=1)
    shared = [
        "algorithm.name=ppo",
        "rollout.chunk_size=4",
        f"rewards.1={{type: model, name: {judge}}}",
    ]
    inline = ray_rlhf.train("tiny.yaml", [*shared, "output_dir=inline", "cluster.inline=true"])
    run = ray_rlhf.train("tiny.yaml", [*shared, "rollout.workers=2"])

    for name in ("adapter_model.safetensors", "heads.safetensors"):
        found, expected = (load_file(folder / "adapter" / name) for folder in (run, inline))
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
        assert all(tensor.any() for tensor in found.values())
    assert {"rollout-1", "scorer-0", "learner-0"} < {log.stem for log in run.glob("logs/*.log")}

    last = kit.json_lines(run / "eval_samples.jsonl")[-1]
    arguments = [gpt2, run / "adapter", last["prompt"], *map(str, last["response_ids"])]
    printed = subprocess.check_output([sys.executable, "-c", PLAIN_PEFT, *arguments])
    assert float(printed) == pytest.approx(last["logprob"], abs=1e-4)


def test_an_offline_run_on_ray_gives_the_inline_adapter_and_evaluation(project):
    shared = ["algorithm.name=ilql", "rewards.0={type: function, path: 'mine.py:vowels'}"]
    inline = ray_rlhf.train("offline.yaml", [*shared, "output_dir=inline"])
    run = ray_rlhf.train("offline.yaml", [*shared, "cluster.inline=false"])
    for name in ("adapter_model.safetensors", "heads.safetensors"):
        found, expected = (load_file(folder / "adapter" / name) for folder in (run, inline))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    found, expected = (kit.json_lines(one / "eval_samples.jsonl") for one in (run, inline))
    assert [line["response"] for line in found] == [line["response"] for line in expected]


def test_a_callable_reaches_the_scorer_and_its_hang_is_reported(project):
    def stuck(responses):
        time.sleep(600)

    reward = ray_rlhf.FunctionReward.of(stuck, timeout=1)
    with pytest.raises(ray_rlhf.RewardError, match=r"(?s)'stuck' gave no answer.*in stuck"):
        ray_rlhf.train("tiny.yaml", rewards=reward)


def test_a_plan_that_cannot_fit_is_refused(project):
    with pytest.raises(ray_rlhf.InputError, match=r"needs 6 CPUs \(rollout 4, .*Ray has 5"):
        ray_rlhf.train("tiny.yaml", ["rollout.workers=4"])
