import json

import pytest

import ray_rlhf
from tests import kit, tiny


def responses(run, *arguments):
    lines = kit.command("generate", run, *arguments, "--json").stdout.splitlines()
    return [json.loads(line)["response"] for line in lines]


def test_greedy_text_is_plain_pefts_under_the_runs_template(project, gpt2):
    run = ray_rlhf.train("offline.yaml", ["data.prompt_template=say: {prompt}"])
    tokenizer = tiny.tokenizer()
    inputs = tokenizer("say: the sea", return_tensors="pt")
    ids = tiny.plain(gpt2, run / "adapter").generate(**inputs, max_new_tokens=4, do_sample=False)
    expected = tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    assert responses(run, "the sea", "--temperature=0", "--max-new-tokens=4") == [expected]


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
