import os
import subprocess
import sys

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


# It ends the process at the first import of a slow library.
UNTIL_SLOW_IMPORT = """
import os, runpy, sys
class Finder:
    def find_spec(self, name, *_):
        if name in ("torch", "transformers", "ray"):
            os._exit(77)
sys.meta_path.insert(0, Finder())
runpy.run_module("ray_rlhf", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("arguments", "doing"),
    [
        ("train tiny.yaml", "Training"),
        ("sweep sweep.yaml", "Running the sweep"),
        ("plan tiny.yaml", "Planning the run"),
        ("data tiny.yaml --json", "Preparing the rows"),
        ("score tiny.yaml data.train=rows.jsonl", "Scoring the responses"),
        ("eval tiny.yaml", "Evaluating"),
        ("generate tiny.yaml hi", "Generating"),
        ("export runs/offline out", "Exporting the model"),
        ("doctor", "Running the checks"),
    ],
)
def test_a_command_says_what_it_does_before_it_imports_torch(project, arguments, doing):
    (project / "sweep.yaml").write_text("{base: tiny.yaml, space: {lora.rank: {choice: [2, 4]}}}")
    if arguments.startswith("export"):
        kit.command("train", "offline.yaml", "train.steps=1")
    line = [sys.executable, "-c", UNTIL_SLOW_IMPORT, *arguments.split()]
    environment = os.environ | {"RAY_RLHF_PROGRESS": "1"}
    done = subprocess.run(line, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (77, ""), done.stderr
    lines = done.stderr.splitlines()
    assert lines[0].startswith(doing) and lines[-1].startswith("Importing torch")
