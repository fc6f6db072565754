import pytest

import ray_rlhf
from tests import kit
from tests.convert.kit import convert, refusal, to_fix

SFT = """
base_model: org/model
datasets: [{path: org/set, type: alpaca}]
adapter: lora
lora_r: 4
lora_alpha: 8
lora_dropout: 0.05
lora_target_linear: yes
lora_model_dir:
wandb_project:
sequence_len: 64
sample_packing: no
micro_batch_size: 2
gradient_accumulation_steps: 2
learning_rate: 2e-4
optimizer: adamw_bnb_8bit
logging_steps: 1
"""
GRPO = """
rl: grpo
lora_dropout: 0
trl: {beta: 0.001, num_generations: 2, reward_funcs: [mine.vowels], loss_type: dr_grpo,
      max_completion_length: 6, chat_template_kwargs: {enable_thinking: false}}
"""


def test_dpo_stays_dpo_and_trains_on_its_own_columns(project, gpt2):
    good, bad = ({"role": "assistant", "content": text} for text in ("good", "bad"))
    rows = [{"chat": kit.chat(f"what {n}"), "better": good, "worse": bad} for n in range(8)]
    kit.write_lines(project / "chats.jsonl", rows)
    ours, left = convert(
        SFT
        + """
rl: dpo
rl_beta: 0.3
datasets:
  - {path: chats.jsonl, ds_type: json, split: train, type: chat_template.default,
     field_messages: chat, field_chosen: better, field_rejected: worse,
     roles: {user: [user, human]}, message_property_mappings: {role: role, content: content}}
"""
    )
    wanted = {"algorithm.name": "dpo", "algorithm.beta": 0.3, "lora.rank": 4, "lora.targets": "all"}
    wanted |= {"train.batch_size": 4, "train.epochs": 1, "train.schedule": "cosine"}
    wanted |= {"train.warmup_steps": 0.03, "data.max_prompt_tokens": 64, "data.truncate": "drop"}
    assert ours.items() >= wanted.items() and left == {"logging_steps"}
    assert not ours.keys() & {"model.quantization", "lora.dropout"}  # TRL's DPO turns dropout off
    run = ray_rlhf.train("ours.yaml", [f"model.name={gpt2}", "cluster.inline=true"])
    first, _ = kit.json_lines(run / "metrics.jsonl")
    assert first["loss"] == pytest.approx(0.6931, abs=1e-3) and first["learning_rate"] == 2e-4


@pytest.mark.parametrize(
    ("extra", "wanted"),
    [
        ("", {"algorithm.name": "sft", "lora.dropout": 0.05, "data.train.path": "org/set"}),
        ("rl: ipo", {"algorithm.name": "dpo", "algorithm.loss": "ipo"}),
        ("rl: dpo\ndpo_loss_type: [ipo]", {"algorithm.loss": "ipo"}),
        ("rl: orpo\norpo_alpha: 0.2", {"algorithm.loss": "orpo", "algorithm.beta": 0.2}),
        ("rl: simpo\ncpo_alpha: 0\nsimpo_gamma: 1", {"algorithm.loss": "simpo"}),
        ("rl: kto\nkto_desirable_weight: 2", {"algorithm.desirable_weight": 2}),
        ("reward_model: true\nnum_labels: 1", {"algorithm.name": "reward_model"}),
        (GRPO, {"algorithm.kl_coef": 0.001, "algorithm.aggregation": "constant"}),
        (GRPO, {"rollout.max_new_tokens": 6, "rewards.0.path": "mine:vowels"}),
        (GRPO, {"data.chat_template_kwargs.enable_thinking": False, "data.truncate": None}),
        ("adapter:", {"lora": None}),
        ("load_in_4bit: true", {"model.quantization": "nf4", "model.double_quantization": True}),
        ("lora_model_dir: a/b", {"model.adapter": "a/b", "algorithm.continue_adapter": True}),
        ("warmup_steps: 0\nwarmup_ratio: 0.1", {"train.warmup_steps": None}),
        ("excess_length_strategy: truncate", {"data.truncate": "right"}),
        ("excess_length_strategy: raise", {"data.truncate": "drop", "data.max_dropped": 0}),
        ("val_set_size: 0.1\nwandb_project: 01", {"data.eval_fraction": 0.1}),
        ("wandb_project: 01", {"tracking.to.0": "wandb", "tracking.project": "01"}),
        (
            "datasets: [{path: a/b, type: completion, field: body}]",
            {"data.format": "raw_text", "data.train.0.columns.text": "body", "data.truncate": None},
        ),
    ],
)
def test_settings_mean_what_they_mean_in_axolotl(project, extra, wanted):
    ours, _ = convert(SFT + extra)
    assert {name: ours.get(name) for name in wanted} == wanted


@pytest.mark.parametrize(
    "extra",
    [
        "rl: gdpo",
        "rl: dpo\ndpo_loss_type: [hinge]",
        "process_reward_model: true",
        "kd_trainer: true",
        "diffusion: {steps: 4}",
        "adapter: llama-adapter",
    ],
)
def test_another_algorithm_is_refused(project, extra):
    message = refusal(SFT + extra)
    assert "cannot be converted" in message and extra.splitlines()[-1].split(":")[0] in message


@pytest.mark.parametrize(
    ("extra", "note"),
    [
        ("train_on_inputs: true", "train_on_inputs: true"),
        ("sample_packing: true", "sample_packing"),
        ("optimizer: muon", 'optimizer: "muon"'),
        ("val_set_size: 100", "counts 100 rows"),
        ("datasets: [{path: a/b, type: mine.transform}]", "the type mine.transform"),
        ("datasets: [{path: a/b, roles_to_train: [user]}]", "roles_to_train"),
        ("datasets: [{path: a/b, data_files: [x.json]}]", "data_files"),
        ("datasets: [{path: a.jsonl, split: 'train[:5]'}]", "is read whole"),
        ("datasets: [{path: a/b, type: {field_output: y, format: 'Q: {instruction}'}}]", "Q: "),
    ],
)
def test_what_changes_the_run_is_marked(project, extra, note):
    (marked,) = to_fix(SFT + extra)
    assert note in marked
