"""A run of `reward_model` as a reward."""

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import ray_rlhf
from ray_rlhf.rewards.scorer import Scorer, check_rewards
from tests import kit, tiny

METHOD = "algorithm.name=reward_model"
TEXTS = [(row["prompt"], row[side]) for side in ("chosen", "rejected") for row in kit.EVAL_ROWS]


def scores(name):
    config = kit.settings(rewards=[{"type": "model", "name": str(name)}])
    check_rewards(config, [])
    samples = [kit.sample(prompt=prompt, text=response) for prompt, response in TEXTS]
    return Scorer(config).score(samples, 1, False).total


@pytest.mark.parametrize("kind", ["decoder", "encoder"])
@pytest.mark.parametrize("override", ["lora.rank=4", "lora=null", "model.num_layers_unfrozen=0"])
def test_saved_merged_and_loaded_under_another_seed_it_gives_the_same_scores(
    project, gpt2, kind, override
):
    base = gpt2 if kind == "decoder" else tiny.encoder(project / "bert")
    run = ray_rlhf.train("offline.yaml", [METHOD, f"model.name={base}", override])
    last = kit.json_lines(run / "metrics.jsonl")[-1]
    kit.command("export", run, "out")
    torch.manual_seed(123)
    found = scores(run)
    means = torch.tensor(found).view(2, -1).mean(1)
    kit.assert_close(means, [last["eval/chosen"], last["eval/rejected"]])
    assert last["eval/margin"] > 0.01
    assert scores(project / "out") == pytest.approx(found, abs=1e-4)

    load = hf.AutoModelForSequenceClassification.from_pretrained
    models, tokenizer = [load("out")], hf.AutoTokenizer.from_pretrained("out")
    if override != "lora=null":
        models.append(peft.PeftModel.from_pretrained(load(base, num_labels=1), run / "adapter"))
    for model in models:
        plain = [model.eval()(**tokenizer(a + b, return_tensors="pt")).logits for a, b in TEXTS]
        kit.assert_close(torch.cat(plain)[:, 0], found)


def test_a_missing_head_is_an_error(project):
    run = ray_rlhf.train("offline.yaml", [METHOD])
    (run / "adapter/heads.safetensors").unlink()
    with pytest.raises(ray_rlhf.InputError, match="has lost its head"):
        scores(run)
    weights = run / "adapter/adapter_model.safetensors"
    save_file({n: t.clone() for n, t in load_file(weights).items() if "score" not in n}, weights)
    with pytest.raises(ray_rlhf.InputError, match=r"lacks score\.weight"):
        scores(run / "adapter")
    with pytest.raises(ray_rlhf.InputError, match="a run of sft, which has no head"):
        scores(ray_rlhf.train("offline.yaml", ["output_dir=sft"]))
