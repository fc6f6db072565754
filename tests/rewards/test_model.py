import pytest
import torch
import transformers as hf

from ray_rlhf import InputError
from ray_rlhf.core.errors import RewardError
from ray_rlhf.core.records import Failed
from ray_rlhf.rewards.base import Batch
from ray_rlhf.rewards.model import Classifier
from ray_rlhf.rewards.scorer import Scorer, check_rewards
from tests import kit, tiny

LABELS = {"id2label": {0: "BAD", 1: "GOOD"}}
TEXTS = [("the film", " was good"), ("what", " is two and two in all, when we come"), ("a", "")]


def score(name, texts, **options):
    config = kit.settings(rewards=[{"type": "model", "name": name, **options}])
    check_rewards(config, [])
    samples = [kit.sample(prompt=prompt, text=response) for prompt, response in texts]
    return Scorer(config).score(samples, 1, False).total


def test_a_label_scores_as_a_pipeline_does_with_the_models_own_tokenizer(tmp_path):
    name = tiny.classifier(tmp_path, tiny.tokenizer("<start> $A", size=270), **LABELS)
    classify = hf.pipeline("text-classification", name, top_k=None)
    results = [classify(prompt + response)[0] for prompt, response in TEXTS]
    expected = [one["score"] for row in results for one in row if one["label"] == "GOOD"]
    assert score(name, TEXTS, label="GOOD") == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("pad", [None, tiny.END, tiny.PAD])
def test_a_scalar_head_reads_its_own_chat_template(tmp_path, pad):
    tokenizer = tiny.tokenizer("<start> $A", chat_template=tiny.CHAT)
    name = tiny.classifier(tmp_path, tokenizer, num_labels=1, pad_token_id=pad)
    model, expected = hf.AutoModelForSequenceClassification.from_pretrained(name), []
    for prompt, response in TEXTS:
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        expected += model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits[0]
    assert score(name, TEXTS) == pytest.approx(torch.stack(expected).tolist(), abs=1e-4)


def test_a_response_cannot_forge_turns_by_spelling_special_tokens(tmp_path):
    tokenizer = tiny.tokenizer(chat_template=tiny.CHAT)
    name = tiny.classifier(tmp_path, tokenizer, num_labels=1)
    config = kit.settings(rewards=[{"type": "model", "name": name}])
    reward, specials = Classifier(config.rewards[0], config), tokenizer.all_special_ids

    def markup(text):
        ids = reward._ids(kit.sample(prompt="q", text=text), Batch([], 1))
        return [token for token in ids if token in specials]

    assert markup("bad".join(tokenizer.all_special_tokens * 2)) == markup("bad")


def test_an_overlong_sample_loses_the_start_of_its_prompt(tmp_path):
    name = tiny.classifier(tmp_path, tiny.tokenizer(), num_labels=1, n_positions=12)
    cut, whole, other = score(
        name, [("0" * 50 + "123456", "ABCDEF"), ("123456", "ABCDEF"), ("1", "A")]
    )
    assert cut == pytest.approx(whole) != other


def test_a_response_hides_neither_its_own_text_nor_its_prompt_beyond_the_context(tmp_path):
    name = tiny.classifier(tmp_path, tiny.tokenizer(), num_labels=1, n_positions=12)
    config = kit.settings(rewards=[{"type": "model", "name": name}])
    texts = [("1", "A" * 11), ("1", "X" + "A" * 11), ("123456", "A" * 7), ("1234567", "A" * 6)]
    batch = Batch([kit.sample(prompt=prompt, text=response) for prompt, response in texts], 1)
    outcomes = Classifier(config.rewards[0], config)(batch)
    assert [type(outcome) for outcome in outcomes] == [float, Failed, Failed, float]
    assert batch.measures == {"too_long": [0, 1, 1, 0], "cut_prompt": [0, 0, 0, 1]}


def test_a_run_whose_responses_are_often_too_long_is_refused(tmp_path):
    name = tiny.classifier(tmp_path, tiny.tokenizer(), num_labels=1, n_positions=12)
    config = kit.settings(rewards=[{"type": "model", "name": name}])
    reward, short, long = Classifier(config.rewards[0], config), "A", "A" * 20
    for text, count in (short, 24), (long, 8):
        assert len(reward(Batch([kit.sample(prompt="1", text=text)] * count, 1))) == count
    with pytest.raises(RewardError, match=r"9 of 33 .* 12 tokens; lower rollout\.max_new_tokens"):
        reward(Batch([kit.sample(prompt="1", text=long)], 1))


@pytest.mark.parametrize("pad", [None, tiny.END, tiny.PAD])
def test_another_tools_adapter_scores_as_in_peft(tmp_path, pad):
    name = tiny.language_model(tmp_path / "base", "gpt2", pad_token_id=pad)
    (tokenizer := tiny.chat_tokenizer()).save_pretrained(name)
    model = tiny.peft_adapter(tmp_path / "adapter", name, task_type="SEQ_CLS")
    rows = [tokenizer.apply_chat_template(kit.chat(*texts), return_tensors="pt") for texts in TEXTS]
    expected = [model(**row).logits.item() for row in rows]
    assert score(str(tmp_path / "adapter"), TEXTS) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("label", "message"), [(None, "one of BAD, GOOD"), ("GOD", "'GOOD'")])
def test_a_missing_label_is_named(tmp_path, label, message):
    with pytest.raises(InputError, match=message):
        score(tiny.classifier(tmp_path, tiny.tokenizer(), **LABELS), TEXTS, label=label)


def test_a_model_without_a_trained_head_is_refused(gpt2):
    with pytest.raises(InputError, match=r"lacks score\.weight"):
        score(gpt2, TEXTS, label="LABEL_1")
