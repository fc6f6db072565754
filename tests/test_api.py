"""Whole runs, inline."""

import re
from pathlib import Path
from statistics import fmean

import pytest

import ray_rlhf
from tests import kit, tiny

ADAPTER = "adapter/adapter_model.safetensors"


def train(*overrides, config="tiny.yaml", **given):
    return ray_rlhf.train(config, ["cluster.inline=true", *overrides], **given)


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("gpt2", ["algorithm.name=grpo"]),
        ("gpt2", ["algorithm.name=rloo"]),
        ("gpt2", ["algorithm.name=ppo", "train.learning_rate=0.003"]),
        ("gpt2", ["lora=null"]),
        ("gpt2", ["model.dtype=bfloat16"]),
        kit.long(
            "t5", ["algorithm.name=ppo", "algorithm.critic=separate", "train.learning_rate=0.003"]
        ),
    ],
)
def test_the_reward_rises(request, project, model, overrides):
    name = request.getfixturevalue(model)
    # Half of the tokens, chosen so that the frozen head can tell them from the rest.
    wanted = tiny.plain(name).get_output_embeddings().weight[:, 0] > 0

    def share(completion_ids):
        return [wanted[ids].float().mean().item() for ids in completion_ids]

    longer = ("train.steps=12", "train.batch_size=64", "rollout.max_new_tokens=3")
    run = train(f"model.name={name}", *longer, *overrides, rewards=share)
    rewards = [line["reward/mean"] for line in kit.json_lines(run / "metrics.jsonl")[1:]]
    assert fmean(rewards[-2:]) > rewards[0] + 0.2


def test_the_runs_folder(project, gpt2, capsys):
    run = train("eval.every=2", "algorithm.name=ppo")
    assert run == project / "runs" / "tiny"
    assert "16 samples = 4 prompts × 4" in capsys.readouterr().out
    assert (run / "adapter/heads.safetensors").exists() and (run / "logs/driver.log").exists()

    lines = kit.json_lines(run / "metrics.jsonl")
    assert [line["step"] for line in lines] == [0, 1, 2, 3]
    assert [line["step"] for line in lines if "eval/vowels" in line] == [0, 2, 3]
    promised = (
        "loss grad_norm time/step time/rollout time/reward time/learn reward/mean reward/vowels "
        "kl/mean response/length policy/logprob_gap eval/reward"
    )
    assert all(isinstance(lines[-1][name], float) for name in promised.split())

    samples = [line for line in kit.json_lines(run / "samples.jsonl") if line["step"] == 1]
    assert len(samples) == 8
    for line in samples:
        assert line["prompt_ids"] == tiny.tokenizer().encode(line["prompt"])
        assert line["reward"] == sum(map(line["response"].count, "aeiou"))
        sample = kit.sample(line["prompt_ids"], line["response_ids"])
        kit.assert_close(kit.plain_logprobs(tiny.plain(gpt2), [sample]).sum(), line["logprob"])


def test_the_saved_config_repeats_the_run_and_another_seed_does_not(project):
    run = train()
    left = re.findall(r"(\w+): auto", (run / "config.yaml").read_text())
    for_the_machine = {"compile", "kv_cache_tokens", "cache_gb"}
    limits = {"max_prompt_tokens", "max_response_tokens", "truncate", "context_tokens"}
    assert set(left) == {"format", "importance", "keep_best"} | for_the_machine | limits
    again = train("output_dir=again", config=run / "config.yaml")
    other = train("output_dir=other", "seed=1")
    assert (run / ADAPTER).read_bytes() == (again / ADAPTER).read_bytes()
    assert (run / ADAPTER).read_bytes() != (other / ADAPTER).read_bytes()


def test_chunks_and_the_cache_change_no_sample(project):
    runs = train(), train("output_dir=b", "rollout.chunk_size=3", "rollout.cache_gb=0")
    first, second = (kit.json_lines(run / "samples.jsonl") for run in runs)
    assert [line["response_ids"] for line in first] == [line["response_ids"] for line in second]


@pytest.mark.parametrize("key", ["adapter", "name"])
@pytest.mark.parametrize("lora", ["lora.rank=4", "lora=null"])
def test_a_run_starts_from_another(project, lora, key):
    before = kit.json_lines(train(lora) / "eval_samples.jsonl")[-4:]
    run = train("output_dir=next", f"model.{key}=runs/tiny", "train.steps=1")
    after = kit.json_lines(run / "eval_samples.jsonl")[:4]
    assert [line["response"] for line in after] == [line["response"] for line in before]


def test_rows_in_memory_with_a_maths_reward_that_skips_some(project):
    rows = [{"question": "two and two", "answer": "#### 4"}, {"prompt": "no gold"}]
    others = [{"question": "one and two", "answer": "#### 3"}, {"prompt": "none either"}]
    run = train(rewards={"type": "math"}, data=rows, eval_data=others)
    last = kit.json_lines(run / "metrics.jsonl")[-1]
    assert (last["reward/missing"], last["eval/missing"]) == (8, 1)
    assert last["eval/accuracy"] + last["eval/math/wrong"] + last["eval/math/no_answer"] == 1


def test_an_earlier_run_is_moved_aside_whole(project):
    earlier = (train() / ADAPTER).read_bytes()
    run = train("seed=1", "train.resume=false")
    assert (run / "previous/1" / ADAPTER).read_bytes() == earlier != (run / ADAPTER).read_bytes()
    assert len(kit.json_lines(run / "metrics.jsonl")) == 4


def test_a_users_own_files_are_never_disturbed(project):
    Path("config.yaml").write_text("mine")
    with pytest.raises(ray_rlhf.InputError, match="not from a run"):
        train("output_dir=.")
    assert Path("config.yaml").read_text() == "mine"
