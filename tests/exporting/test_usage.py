"""The model card's program runs, for a merged model and for an adapter."""

import contextlib
import re
from pathlib import Path

import pytest
import torch

import ray_rlhf
from tests import kit, tiny

CHAT = ["model.chat_template=chat.jinja", "data.system_prompt=Be brief."]


def run_card(folder, base):
    """The program's variables. The card names a local base only by its last part."""
    card = (folder / "README.md").read_text()
    assert str(Path(base).parent) not in card
    (program,) = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    with contextlib.chdir(folder):
        exec(program.replace(repr(Path(base).name), repr(base)).replace("=64", "=4"), names := {})
    return names


@pytest.mark.parametrize(
    ("model", "overrides"),
    [("gpt2", [*CHAT, "rollout.stop=[zz]"]), ("t5", []), ("gpt2", ["algorithm.name=reward_model"])],
)
def test_the_adapter_and_the_merged_model_agree(request, project, model, overrides):
    base = request.getfixturevalue(model)
    Path("chat.jinja").write_text(tiny.CHAT_ML)
    run = ray_rlhf.train("offline.yaml", [f"model.name={base}", "train.steps=2", *overrides])
    merged = run_card(ray_rlhf.export(run, "merged"), base)
    assert "The adapter is in" in kit.command("export", run, "alone", "--adapter").stdout
    assert not Path("alone/model.safetensors").exists()
    alone = run_card(project / "alone", base)
    ids = merged["inputs"].input_ids
    assert torch.equal(alone["inputs"].input_ids, ids)
    more = {"decoder_input_ids": ids} if model == "t5" else {}
    kit.assert_close(*(names["model"](input_ids=ids, **more).logits for names in (alone, merged)))
    assert Path("merged/Modelfile").exists() == (overrides[:1] == CHAT[:1])


def test_a_run_without_an_adapter_cannot_export_one(project):
    run = ray_rlhf.train("offline.yaml", ["lora=null", "train.steps=1"])
    assert "trained no adapter" in kit.command("export", run, "out", "--adapter", status=2).stderr
    assert not Path("out").exists()
