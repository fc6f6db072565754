"""Runs on rows with images, from the commands to the report."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml

import ray_rlhf
from ray_rlhf.core.images import Image
from ray_rlhf.driver import evaluation
from tests import kit, tiny_vision
from tests.tiny_vision import picture


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_vision.vision_model(tmp_path_factory.mktemp("vision"), "idefics3")


@pytest.fixture(autouse=True)
def shapes(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    for name, numbers in ("rows", range(4)), ("held", range(4, 7)):
        for number in numbers:
            picture(number, (20 + number, 300)).save(f"{number}.png")
        rows = [
            {"prompt": "what", "response": "so " * n + "good", "image": f"{n}.png"} for n in numbers
        ]
        kit.write_lines(Path(f"{name}.jsonl"), [*rows, {"prompt": name, "response": "a"}])
    Path("mine.py").write_text(
        "def width(responses, image):\n"
        "    return [(x.width if x else 0) + len(r) / 100 for r, x in zip(responses, image)]\n"
    )
    settings = {
        "model": {"name": model, "dtype": "float32", "processor": {"do_image_splitting": False}},
        "data": {"train": "rows.jsonl", "eval": "held.jsonl"},
        "algorithm": {"name": "grpo"},
        "rollout": {"max_new_tokens": 4, "samples_per_prompt": 2},
        "rewards": [{"type": "function", "path": "mine.py:width"}],
        "train": {"steps": 1, "batch_size": 4, "learning_rate": 0.01},
        "cluster": {"inline": True},
        "output_dir": "run",
    }
    Path("shapes.yaml").write_text(yaml.safe_dump(settings))


def test_data_and_score_show_the_images():
    shown = kit.command("data", "shapes.yaml").stdout
    assert "an image of 20×300" in shown and "<image>×4" in shown
    scored = kit.command("score", "shapes.yaml", "--json").stdout.splitlines()
    assert [int(json.loads(line)["reward"]) for line in scored] == [20, 21, 22, 23, 0]


def test_a_run_logs_thumbnails_and_notices_a_changed_image():
    run = ray_rlhf.train("shapes.yaml")
    logged = kit.json_lines(run / "eval_samples.jsonl")[:4]
    assert [int(line["reward"]) for line in logged] == [24, 25, 26, 0] and "images" not in logged[3]
    (thumbnail,) = logged[0]["images"]
    assert Image.from_data_url(thumbnail).size == (15, 192)
    assert f'<img src="{thumbnail}"' in (run / "report.html").read_text()
    ray_rlhf.evaluate(run, output=run / "all.jsonl")
    assert [x.get("images") for x in kit.json_lines(run / "all.jsonl")] == [
        x.get("images") for x in logged
    ]

    greedy = ["eval.temperature=0", "rollout.max_new_tokens=12"]
    first, other = (ray_rlhf.generate(run, "what", greedy, images=[picture(n)]) for n in (0, 1))
    picture(0).save("new.png")
    options = "--image", "new.png", "--temperature", 0, "--max-new-tokens", 12, "--json"
    said = json.loads(kit.command("generate", run, "what", *options).stdout)
    assert [said["response"]] == first != other

    picture(9, (20, 300)).save("0.png")
    with pytest.raises(ray_rlhf.InputError, match=r"data\.train has other content"):
        ray_rlhf.train("shapes.yaml", ["train.steps=2", "train.resume=true"])


def test_a_held_out_set_gives_the_same_figures_in_parts(monkeypatch):
    def measured():
        found = ray_rlhf.evaluate("shapes.yaml", ["algorithm.name=sft", "eval.temperature=0"])
        return {name: found[f"eval/{name}"] for name in ("loss", "loss_stderr", "reward")}

    whole = measured()
    monkeypatch.setattr(evaluation, "_IMAGE_BYTES_AT_ONCE", 1)
    assert measured() == pytest.approx(whole, abs=1e-4)


def test_a_trainer_scores_the_image_that_it_sampled_from(model):
    with ray_rlhf.Trainer("shapes.yaml") as trainer:
        samples = trainer.sample([{"prompt": "what", "image": picture(n)} for n in (0, 1)], n=1)
        assert [x.columns["images"] for x in samples] == [[picture(0)], [picture(1)]]
        rows = [x.columns | {"prompt": x.prompt, "response": "good"} for x in samples]
        found = trainer.logprobs(rows)
        trainer.forward_backward(rows)
        assert trainer.optim_step()["loss"] == pytest.approx(-np.mean(found), abs=1e-4)
    plain = tiny_vision.plain(model)[0]
    processor = tiny_vision.plain_processor(model, do_image_splitting=False)
    text = processor.apply_chat_template(kit.chat("<image>what", "good"))
    for number, logprobs in enumerate(found):
        inputs, length = tiny_vision.plain_inputs(processor, text, [picture(number)]), len(logprobs)
        wanted = plain(**inputs).logits[0, -length - 1 : -1].log_softmax(-1)
        kit.assert_close(wanted.gather(1, inputs["input_ids"][0, -length:, None])[:, 0], logprobs)
