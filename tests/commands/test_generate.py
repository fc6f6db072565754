import json
import shutil

import pytest

import ray_rlhf
from tests import kit, tiny

GREEDY = "--temperature=0", "--max-new-tokens=4"


def responses(run, *arguments):
    lines = kit.command("generate", run, *arguments, "--json").stdout.splitlines()
    return [json.loads(line)["response"] for line in lines]


def greedy(model, prompt):
    tokenizer = tiny.tokenizer()
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=4, do_sample=False)
    return [tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)]


def test_greedy_text_is_plain_pefts_under_the_runs_template(project, gpt2):
    run = ray_rlhf.train("offline.yaml", ["data.prompt_template=say: {prompt}"])
    expected = greedy(tiny.plain(gpt2, run / "adapter"), "say: the sea")
    assert responses(run, "the sea", *GREEDY) == expected


def test_a_plain_model_is_given_by_its_folder_or_its_hub_id(project, gpt2, monkeypatch):
    expected, cached = greedy(tiny.plain(gpt2), "the sea"), project / "hub/models--acme--tiny"
    assert responses(gpt2, "the sea", *GREEDY, "--set=model.dtype=float32") == expected
    shutil.copytree(gpt2, cached / "snapshots" / ("1" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("1" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    overrides = ["eval.temperature=0", "rollout.max_new_tokens=4", "model.dtype=float32"]
    assert ray_rlhf.generate("acme/tiny", "the sea", overrides) == expected
    assert not (project / "runs").exists()


@pytest.mark.parametrize(
    "change",
    [
        "lora=null",
        "algorithm.name=ppo",
        "algorithm.name=ilql",
        "algorithm={name: distill, teacher: adapter}",
        "data.train=absent.jsonl",
    ],
)
def test_a_config_gives_its_starting_model_under_its_template(project, gpt2, change):
    expected = greedy(tiny.peft_adapter(project / "adapter", gpt2), "say: the sea")
    changes = change, "model.adapter=adapter", "data.prompt_template=say: {prompt}"
    options = [f"--set={setting}" for setting in changes]
    assert responses("tiny.yaml", "the sea", *GREEDY, *options) == expected
    assert not (project / "runs").exists()


def test_a_recipe_or_settings_in_memory_may_be_given(project, gpt2):
    expected, model = greedy(tiny.plain(gpt2), "the sea"), {"name": gpt2, "dtype": "float32"}
    overrides = ["eval.temperature=0", "rollout.max_new_tokens=4", f"model={json.dumps(model)}"]
    for source in ("sft_sentiment", ray_rlhf.load_config("tiny.yaml")):
        assert ray_rlhf.generate(source, "the sea", overrides) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("runs/typo", "there is no run at"),
        ("acme/absent", "no such folder, so taken as a hub id"),
        ("absent.yaml", "there is no config file"),
        ("tiny.yaml --step=3", "--step needs a run's folder"),
        ("acme/absent --stage=sft", "--stage needs a pipeline's config"),
        ("offline.yaml --set=algorithm.name=reward_model", "are for a reward model"),
    ],
)
def test_what_cannot_generate_gets_a_plain_error(project, arguments, message):
    (project / "runs").mkdir()
    assert message in kit.command("generate", *arguments.split(), "hi", status=2).stderr


@pytest.mark.parametrize(("model", "lora"), [("gpt2", "lora.rank=8"), ("t5", "lora=null")])
def test_ilql_prefers_the_rare_good_response_and_its_export_says_it_will_not(
    request, project, model, lora
):
    rows = [{"prompt": "what", "response": r, "reward": int(r == "YZ")} for r in ("XZ", "XZ", "YZ")]
    name = f"model.name={request.getfixturevalue(model)}"
    settings = [
        name,
        lora,
        "algorithm={name: ilql, polyak: 0.5, decode_beta: 2}",
        "train={steps: 100, learning_rate: 0.01, schedule: cosine}",
        "eval.temperature=0",
    ]
    run = ray_rlhf.train("offline.yaml", [*settings, "data.eval=null"], data=rows)
    assert responses(run, "what") == ["YZ"]
    assert responses(run, "what", "--set=algorithm.decode_beta=0") == ["XZ"]
    assert "lacks ILQL's guidance" in kit.command("export", run, "out").stdout
    assert "lacks ILQL's guidance" in (project / "out/README.md").read_text()


def test_a_reward_model_writes_nothing(project):
    run = ray_rlhf.train("offline.yaml", ["algorithm.name=reward_model"])
    assert "is a reward model" in kit.command("generate", run, "hi", status=2).stderr


def test_a_prompt_may_be_a_list_of_messages(project):
    run = ray_rlhf.train("offline.yaml", ["data.system_prompt=be", "lora=null", "train.steps=1"])
    prompts = (
        "what",
        json.dumps(kit.chat("what")),
        json.dumps({"messages": kit.chat("a", "b", "c")}),
    )
    printed = kit.command("generate", run, *prompts, "--temperature=0", "--json").stdout
    text, same, _ = (json.loads(line)["response"] for line in printed.splitlines())
    assert text == same
