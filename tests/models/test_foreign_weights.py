"""Adapters and reward models that other tools saved give the same logits here."""

import json

import peft
import pytest
import torch
import transformers as hf

import ray_rlhf
from ray_rlhf.rewards.scorer import Scorer, check_rewards
from tests import kit, tiny

SAMPLES = [kit.sample([5, 6, 7], [8, 9, 300])]
ADAPTERS = {
    "a copy of the head": dict(modules_to_save=["lm_head"]),
    "a copy of the embeddings": dict(modules_to_save=["embed_tokens"]),
    "both, with added tokens": dict(modules_to_save=["embed_tokens", "lm_head"]),
    "LoRA on the head": dict(target_modules=["q_proj", "lm_head"]),
    "LoRA on the embeddings": dict(target_modules=["q_proj", "embed_tokens"]),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_on_a_tied_base_trains_and_exports_with_pefts_logits(project, case):
    name = tiny.language_model(project / "base", "llama", tie_word_embeddings=True)
    model, tokenizer = tiny.plain(name), tiny.tokenizer()
    if "added" in case:
        tokenizer.add_tokens(["<new>"])
        model.resize_token_embeddings(len(tokenizer))
    options = dict(r=2, target_modules=["q_proj"], init_lora_weights=False) | ADAPTERS[case]
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    for parameter in filter(lambda one: one.requires_grad, model.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("theirs")
    tokenizer.save_pretrained("theirs")
    expected = kit.plain_logprobs(model, SAMPLES)

    policy = kit.policy(kit.settings(name, "model.adapter=theirs"), learning=False)
    kit.assert_close(policy(kit.tokens(SAMPLES)).logprobs, expected)
    idle = [
        f"model.name={name}",
        "model.adapter=theirs",
        "train.learning_rate=1e-12",
        "train.steps=1",
    ]
    run = ray_rlhf.train("offline.yaml", [*idle, "data.eval=null"])
    kit.command("export", run, "out")
    for loaded in peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter"), tiny.plain("out"):
        kit.assert_close(kit.plain_logprobs(loaded, SAMPLES), expected)


def test_a_reward_model_whose_config_does_not_say_that_it_has_one_output(tmp_path):
    name, path = tiny.classifier(tmp_path, tiny.tokenizer(), num_labels=1), tmp_path / "config.json"
    stored = json.loads(path.read_text())
    path.write_text(json.dumps({key: stored[key] for key in stored if "label" not in key}))
    config = kit.settings(rewards=[{"type": "model", "name": name}])
    check_rewards(config, [])
    (found,) = Scorer(config).score([kit.sample(prompt="the", text=" film")], 1, False).total
    plain = hf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)
    expected = plain(**tiny.tokenizer()("the film", return_tensors="pt")).logits.item()
    assert found == pytest.approx(expected, abs=1e-5)
