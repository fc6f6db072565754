"""The export of a run on a model that takes images, in plain transformers."""

import json
import re
from pathlib import Path

import pytest
import torch

import ray_rlhf
from ray_rlhf.config.model import ModelSettings
from ray_rlhf.models.loading.base_files import save_processor
from ray_rlhf.serving.calls import ModelCall
from ray_rlhf.text.image_marks import mark
from ray_rlhf.text.processor import load_processor
from ray_rlhf.text.tokenizer_files import save_tokenizer
from tests import kit, tiny_vision
from tests.serving import served
from tests.tiny_vision import image

A = image(0)


def test_the_cards_program_shows_the_model_an_image_as_the_run_does(project, monkeypatch):
    base = tiny_vision.vision_model(project / "base", "idefics3")
    own = ["model.processor={do_image_splitting: false}", "data.system_prompt=be so good"]
    own += [f"model.name={base}", "output_dir=run", "train.steps=1", "data.eval=null"]
    run = ray_rlhf.train("offline.yaml", own)
    call = ModelCall("run", kit.chat(mark(A) + "Your prompt"), {}, 1, 0, logprobs=0, images=(A,))
    (ours,) = served.answers(served.load(run), call)
    for adapter in False, True:
        folder = ray_rlhf.export(str(run), str(project / f"{adapter}"), adapter=adapter)
        monkeypatch.chdir(folder)
        Path("photo.jpg").write_bytes(A.read())
        programs = re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)
        program = "".join(programs).replace("'base'", repr(base)).replace("tokens=64", "tokens=1")
        exec(program, names := {})
        assert names["inputs"].input_ids.shape[1] == ours.prompt_tokens
        logits = names["model"](**names["inputs"]).logits[0, -1]
        logits[names["model"].config.image_token_id] = -torch.inf
        kit.assert_close(logits.log_softmax(0).max(), ours.logprobs[0].logprob)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "options", [{"max_pixels": 256}, {"size": {"shortest_edge": 64, "longest_edge": 256}}]
)
def test_the_options_are_written_wherever_the_base_has_its_own(tmp_path, nested, options):
    base = Path(tiny_vision.vision_model(tmp_path / "base", "qwen3_vl"))
    own, whole = base / "preprocessor_config.json", base / "processor_config.json"
    stored = json.loads(own.read_text()) | {"min_pixels": 256, "max_pixels": 1024}
    own.write_text(json.dumps(stored))
    if nested:
        whole.write_text(json.dumps(json.loads(whole.read_text()) | {"image_processor": stored}))
        own.unlink()
    settings = ModelSettings(name=str(base), processor=options)
    ours = load_processor(settings)
    (out := tmp_path / "out").mkdir()
    save_processor(settings, out)
    save_tokenizer(ours.tokenizer, settings, out)
    (base / "config.json").rename(out / "config.json")
    found = tiny_vision.plain_inputs(tiny_vision.plain_processor(out), ours.marker, [A])
    assert torch.equal(found["pixel_values"], ours.inputs(ours.marker, [A])["pixel_values"])
    assert len(found["pixel_values"]) <= 16
