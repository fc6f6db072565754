import json

import pytest

import ray_rlhf
from tests import kit
from tests.convert.kit import convert, refusal, to_fix

SFT = """
model_name_or_path: org/model
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 4
dataset: hub
template: qwen
cutoff_len: 64
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
num_train_epochs: 1.0
warmup_ratio: 0.1
plot_loss: true
"""
DATA_SETS = {
    "hub": {"hf_hub_url": "org/set", "subset": "en"},
    "pairs": {
        "file_name": "pairs.jsonl",
        "ranking": True,
        "formatting": "sharegpt",
        "columns": {"messages": "conversations", "chosen": "better", "rejected": "worse"},
    },
    "inputs": {"file_name": "inputs.jsonl", "columns": {"prompt": "input", "response": "target"}},
    "text": {"hf_hub_url": "org/text", "columns": {"prompt": "body"}},
    "pictures": {"hf_hub_url": "org/pictures", "columns": {"images": "picture"}},
    "films": {"hf_hub_url": "org/films", "columns": {"videos": "film"}},
    "bots": {"hf_hub_url": "org/bots", "tags": {"role_tag": "role", "assistant_tag": "bot"}},
    "script": {"script_url": "loader"},
}


@pytest.fixture(autouse=True)
def data(project):
    (project / "data").mkdir()
    (project / "data/dataset_info.json").write_text(json.dumps(DATA_SETS))
    return project / "data"


def test_dpo_stays_dpo_and_trains_on_the_described_file(data, gpt2):
    good, bad = ({"from": "gpt", "value": text} for text in ("good", "bad"))
    chats = ([{"from": "human", "value": f"what {n}"}] for n in range(8))
    rows = [{"conversations": chat, "better": good, "worse": bad} for chat in chats]
    kit.write_lines(data / "pairs.jsonl", rows)
    ours, left = convert(SFT + "stage: dpo\npref_beta: 0.3\ndataset: pairs")
    wanted = {"algorithm.name": "dpo", "algorithm.beta": 0.3, "lora.alpha": 8, "lora.rank": 4}
    wanted |= {"lora.targets": "all", "train.learning_rate": 5e-5, "train.schedule": "linear"}
    wanted |= {"train.warmup_steps": 0.1, "data.max_prompt_tokens": 64, "data.truncate": "right"}
    assert ours.items() >= wanted.items() and left == {"plot_loss"}
    run = ray_rlhf.train(
        "ours.yaml", [f"model.name={gpt2}", "model.dtype=float32", "cluster.inline=true"]
    )
    first, _ = kit.json_lines(run / "metrics.jsonl")
    assert first["loss"] == pytest.approx(0.6931, abs=1e-3)


def test_a_prompt_in_the_column_input_is_read_once(data, gpt2):
    kit.write_lines(data / "inputs.jsonl", [{"input": "what", "target": "good"}])
    convert(SFT + "dataset: inputs")
    shown = kit.command("data", "ours.yaml", f"model.name={gpt2}").stdout
    assert shown.count("what") == 1 and "⟦good" in shown


@pytest.mark.parametrize(
    ("extra", "wanted"),
    [
        ("", {"algorithm.name": "sft", "data.train.subset": "en", "data.train.split": "train"}),
        ("dataset: pictures", {"data.train.0.columns.images": "picture"}),
        ("stage: rm", {"algorithm.name": "reward_model", "algorithm.center_coef": 0}),
        ("stage: kto\nkto_rejected_weight: 2", {"algorithm.undesirable_weight": 2}),
        ("stage: dpo\npref_loss: orpo", {"algorithm.name": "dpo", "algorithm.loss": "orpo"}),
        ("finetuning_type: full", {"lora.rank": None}),
        ("finetuning_type: freeze", {"lora.rank": None, "model.num_layers_unfrozen": 2}),
        ("lora_target: q_proj,v_proj", {"lora.targets.0": "q_proj", "lora.targets.1": "v_proj"}),
        ("quantization_bit: 4", {"model.quantization": "nf4", "model.double_quantization": True}),
        ("adapter_name_or_path: a/b", {"model.adapter": "a/b", "algorithm.continue_adapter": True}),
        ("eval_dataset: hub", {"data.eval.path": "org/set", "data.eval.split": "train"}),
        ("dataset_dir: ONLINE\ndataset: a/b", {"data.train.path": "a/b"}),
        (
            "dataset: hub, inputs\nmix_strategy: interleave_over\ninterleave_probs: 0.2,0.8",
            {"data.train.1.path": "data/inputs.jsonl", "data.train.1.weight": 0.8},
        ),
        (
            "stage: pt\ndataset: text\npacking: false",
            {"data.format": "raw_text", "data.train.0.columns.text": "body", "data.truncate": None},
        ),
    ],
)
def test_settings_mean_what_they_mean_in_llama_factory(extra, wanted):
    ours, _ = convert(SFT + extra)
    assert {name: ours.get(name) for name in wanted} == wanted


def test_ppo_lacks_only_its_reward_model():
    (marked,) = to_fix(SFT + "stage: ppo\nppo_buffer_size: 2\nreward_model: saves/rm")
    config = ray_rlhf.load_config("ours.yaml")
    assert "saves/rm" in marked and (config.algorithm.name, config.rollout.top_p) == ("ppo", 0.7)
    assert (config.train.batch_size, config.algorithm.minibatch_size) == (8, 4)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("stage:", "needs a `stage`"),
        ("stage: grpo", 'stage: "grpo" cannot'),
        ("stage: dpo\npref_loss: hinge", 'pref_loss: "hinge" cannot'),
        ("use_dft_loss: true", "no such loss"),
        ("finetuning_type: oft", "only adapter is LoRA"),
        ("do_train:\ndo_predict: true", "trains nothing"),
    ],
)
def test_another_algorithm_is_refused(extra, message):
    assert message in refusal(SFT + extra)


@pytest.mark.parametrize(
    ("extra", "note"),
    [
        ("dataset: hub,unheard", "has no unheard"),
        ("dataset: films", "the column film"),
        ("freeze_vision_tower: false", "freeze_vision_tower"),
        ("dataset: bots", "assistant_tag: bot"),
        ("dataset: script", "download it"),
        ("max_samples: 10", "max_samples: 10"),
        ("stage: dpo\npref_ftx: 0.1", "pref_ftx: 0.1"),
        ("additional_target: lm_head", "additional_target"),
    ],
)
def test_what_changes_the_run_is_marked(extra, note):
    (marked,) = to_fix(SFT + extra)
    assert note in marked
