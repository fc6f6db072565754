import pytest

from tests import kit


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.yaml", "there is no config file absent.yaml"),
        ("dem", "did you mean 'demo'?"),
        ("tiny.yaml lora.rnak=2", "did you mean 'rank'?"),
        ("tiny.yaml data.train=absent.jsonl", "absent.jsonl does not exist"),
        ("tiny.yaml data.train=empty.jsonl", "empty.jsonl is empty"),
        ("tiny.yaml model.name=./absent", "absent does not exist"),
        ("tiny.yaml model.name=.", "cannot load the model"),
        ("tiny.yaml model.adapter=.", "neither an adapter nor a finished run"),
        ("tiny.yaml model.num_layers_unfrozen=4", "has only 3 decoder blocks"),
        ("tiny.yaml lora.targets=[q_proj]", "'q_proj' matches no linear layer"),
        ("tiny.yaml rollout.max_new_tokens=5000", "holds only 1024 tokens"),
        ("tiny.yaml rewards=[]", "needs at least one"),
        ("tiny.yaml rewards.0.path=mine.py:vowel", "did you mean 'vowels'?"),
        ("tiny.yaml rewards.1.type=math", "'answer', which the data lacks"),
        ("tiny.yaml output_dir=mine.py", "is a file, not a folder"),
        ("offline.yaml data.train=prompts.jsonl", "line 1: the columns found are prompt, but"),
        ("offline.yaml algorithm.continue_adapter=true", "needs model.adapter"),
        ("offline.yaml model.num_layers_unfrozen=0", "only a reward model's head"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(project, arguments, message):
    (project / "empty.jsonl").touch()
    result = kit.command("train", *arguments.split(), "cluster.inline=true", status=2)
    assert not result.stdout
    assert message in result.stderr and len(result.stderr.splitlines()) == 1
    assert not (project / "runs").exists()


@pytest.mark.parametrize("arguments", ["--help", "train demo seed=x", "train demo data.train=./x"])
def test_help_and_config_errors_load_no_heavy_library(tmp_path, arguments):
    loaded = kit.imported(*arguments.split(), cwd=tmp_path)
    assert "typer" in loaded and not loaded & {"torch", "ray", "transformers", "datasets"}
