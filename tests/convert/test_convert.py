import json
import random
from pathlib import Path

import pytest
import yaml

import ray_rlhf
from tests import kit
from tests.convert.kit import convert, refusal, to_fix

PPO = """
model: {model_path: org/model, model_arch_type: causal, num_layers_unfrozen: 2}
tokenizer: {tokenizer_path: org/model, truncation_side: right, padding_side: left}
optimizer: {name: adamw, kwargs: {lr: 3e-5, betas: !!python/tuple [0.9, 0.95], eps: 1.0e-8}}
scheduler: {name: cosine_annealing, kwargs: {T_max: 1e12, eta_min: 3e-5}}
train:
  {total_steps: 16, batch_size: 4, seq_length: 64, epochs: 100, eval_interval: 8, tracker: null,
   checkpoint_interval: 1000, checkpoint_dir: ckpts, seed: 1000, pipeline: PromptPipeline}
method:
  {name: PPOConfig, num_rollouts: 8, chunk_size: 8, ppo_epochs: 4, init_kl_coef: 0.001,
   target: null, horizon: 10000, gamma: 1, lam: 0.95, cliprange: 0.2, cliprange_value: 0.2,
   vf_coef: 1, scale_reward: running, cliprange_reward: 10,
   gen_kwargs: {max_new_tokens: 6, top_k: 0, top_p: 1.0, do_sample: true}}
"""
ILQL = """
model: {model_path: org/model, num_layers_unfrozen: -1}
train: {total_steps: 2, batch_size: 4, seq_length: 64, epochs: 100}
optimizer: {name: adamw, kwargs: {lr: 5e-5}}
scheduler: {name: cosine_annealing, kwargs: {T_max: 2, eta_min: 0}}
method:
  {name: ilqlconfig, tau: 0.7, gamma: 0.99, cql_scale: 0.1, awac_scale: 1, alpha: 0.001, beta: 0,
   steps_for_target_q_sync: 5, two_qs: true, gen_kwargs: {max_new_tokens: 6, beta: [1, 4]}}
"""
QLORA = """
model_name: mine
base_model: org/model
model_family: llama
model_context_window: 128
data: {type: vicuna, dataset: org/set, user_header: "### HUMAN:\\n", response_header: "### BOT:\\n"}
lora: {r: 4, lora_alpha: 32, target_modules: [c_attn], lora_dropout: 0.05, bias: none}
trainer:
  {batch_size: 1, gradient_accumulation_steps: 2, warmup_steps: 1, num_train_epochs: 1,
   learning_rate: 0.0002, logging_steps: 20}
trainer_output_dir: outputs/
model_output_dir: models/
"""
SWEEP = """
tune_config: {mode: max, metric: reward/mean, search_alg: random, scheduler: fifo, num_samples: 2}
optimizer.kwargs.lr: {strategy: loguniform, values: [0.000001, 0.001]}
model.num_layers_unfrozen: {strategy: choice, values: [1, 2]}
method.init_kl_coef: {strategy: qloguniform, values: [0.0001, 0.2, 0.0001]}
train.save_best: {strategy: choice, values: [false]}
"""
TRL = """
model_name_or_path: org/model
dataset_name: rows.jsonl
use_peft: true
lora_r: 4
lora_target_modules: all-linear
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
max_steps: 8
warmup_steps: 0.5
eval_strategy: no
report_to: none
logging_steps: 1
"""
TRL_GRPO = """
num_generations: 4
generation_batch_size: 8
num_iterations: 2
max_completion_length: 6
epsilon_high: 0.28
scale_rewards: none
reward_funcs: [styles.for_trl]
reward_weights: [0.5]
lora_dropout: 0.1
"""
PEFT = "peft_config: {peft_type: LORA, r: 2, lora_alpha: 6, lora_dropout: 0.1}"
DELTA = "delta_kwargs: {delta_type: lora, modified_modules: attention, lora_r: 2, lora_alpha: 6}"
STYLES = """
def for_trlx(samples, prompts, outputs, **kwargs):
    return [float(len(output)) for output in outputs]
def for_trl(completions, completion_ids, **kwargs):
    return [len(ids) / 10 for ids in completion_ids]
"""


@pytest.mark.parametrize("lora", [PEFT, DELTA, "peft_config: null"])
def test_trlx_ppo_trains_with_rewards_in_either_style(project, gpt2, lora):
    ours, left = convert(PPO.replace("unfrozen: 2", f"unfrozen: 2, {lora}"))
    wanted = {"train.steps": 2, "train.batch_size": 8, "algorithm.minibatch_size": 4}
    wanted |= {"eval.every": 1, "data.max_prompt_tokens": 58, "algorithm.scale_scores": True}
    wanted |= {"lora": None} if "null" in lora else {"lora.rank": 2, "lora.alpha": 6}
    assert ours.items() >= wanted.items() and "train.schedule" not in ours
    always = {"tokenizer.padding_side", "train.pipeline"}
    assert ours["train.adam_beta2"] == 0.95
    assert left == always | ({"model.peft_config.lora_dropout"} if lora is PEFT else set())

    (project / "styles.py").write_text(STYLES)
    rewards = [{"type": "function", "path": f"styles.py:for_{name}"} for name in ("trlx", "trl")]
    own = [f"model.name={gpt2}", "data.train=prompts.jsonl", f"rewards={json.dumps(rewards)}"]
    run = ray_rlhf.train("ours.yaml", [*own, "cluster.inline=true"])
    lines = kit.json_lines(run / "metrics.jsonl")
    assert sum(line["updates/applied"] for line in lines) == 16  # trlx's total_steps
    assert lines[0]["reward/for_trlx"] > 0 and lines[0]["reward/for_trl"] > 0


def test_trls_use_vllm_is_kept_where_vllm_can_sample(project):
    given = TRL + TRL_GRPO + "use_vllm: true\n"
    ours, left = convert(given + "vllm_tensor_parallel_size: 2")
    assert ours["rollout.engine"] == "vllm" and ours["rollout.vllm.tensor_parallel"] == 2
    assert "use_vllm" not in left
    ours, left = convert(given + "load_in_4bit: true")
    assert "rollout.engine" not in ours and "use_vllm" in left


def test_trl_grpo_makes_the_same_number_of_updates(project, gpt2):
    ours, left = convert(TRL + TRL_GRPO)
    wanted = {"algorithm.name": "grpo", "train.steps": 2, "train.warmup_steps": 1, "seed": 42}
    wanted |= {"train.batch_size": 8, "algorithm.minibatch_size": 4, "algorithm.kl_coef": 0}
    wanted |= {"algorithm.scale_advantages": False, "rewards.0.weight": 0.5, "lora.targets": "all"}
    wanted |= {"train.learning_rate": 1e-6, "train.schedule": "linear"}
    assert ours.items() >= wanted.items() and left == {"logging_steps", "lora_dropout"}
    (project / "styles.py").write_text(STYLES)
    run = ray_rlhf.train("ours.yaml", [f"model.name={gpt2}", "cluster.inline=true"])
    assert sum(line["updates/applied"] for line in kit.json_lines(run / "metrics.jsonl")) == 8


@pytest.mark.parametrize(
    ("extra", "options", "wanted"),
    [
        ("assistant_only_loss: true", [], {"algorithm.name": "sft", "lora.dropout": 0.05}),
        (
            "beta: 0.3\nmax_length: 64",
            ["--trainer=dpo"],
            {"algorithm.beta": 0.3, "data.max_prompt_tokens": 64, "data.truncate": "right"},
        ),
        ("", ["--trainer=reward"], {"algorithm.name": "reward_model", "algorithm.center_coef": 0}),
    ],
)
def test_trls_offline_trainers_train(project, gpt2, extra, options, wanted):
    ours, left = convert(TRL + extra, *options)
    assert ours.items() >= wanted.items() and left == {"logging_steps"}
    run = ray_rlhf.train("ours.yaml", [f"model.name={gpt2}", "cluster.inline=true"])
    assert len(kit.json_lines(run / "metrics.jsonl")) == 8


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        ("", [], "add --trainer with sft, dpo"),
        ("beta: 0.1\nmax_length: 64", [], "add --trainer with dpo, kto, orpo or cpo"),
        ("num_generations: 4", [], "add --trainer with grpo or rloo"),
        ("packing: true\nbeta: 0.1", [], "none has all of packing, beta"),
        ("loss_type: hinge", [], 'loss_type: "hinge" cannot be converted'),
        ("loss_type: [sigmoid, sft]", ["--trainer=dpo"], "our dpo has sigmoid, ipo"),
        ("cpo_alpha: 1", [], "our cpo has simpo"),
        ("packing: true\nteacher_model_name_or_path: a/b", [], "distillation"),
        ("num_ppo_epochs: 1", ["--trainer=grpo"], "PPO"),
        ("reward_funcs: [a.b]\nreward_weights: [1, 2]", ["--trainer=rloo"], "has 1 rewards"),
    ],
)
def test_no_algorithm_is_guessed_for_a_trl_config(project, extra, options, message):
    assert message in refusal(TRL + extra, *options)


@pytest.mark.parametrize(
    ("extra", "trainer", "note"),
    [
        ("", "grpo", "add rewards"),
        ("reward_funcs: [tag_count]", "grpo", "tag_count is one of your script's own"),
        ("reward_funcs: [a.b]\nscale_rewards: batch", "grpo", 'scale_rewards: "batch"'),
        ("reward_funcs: [a.b]\ngeneration_kwargs: {min_p: 0.1}", "rloo", "kwargs.min_p: 0.1"),
        (
            "reward_funcs: [a.b, get_soft_overlong_punishment]\nmax_completion_length: 4096",
            "grpo",
            "get_soft_overlong_punishment is left out",
        ),
        ("label_smoothing: 0.1\nuse_dora: no", "dpo", "label_smoothing: 0.1"),
        ("use_dora: yes\nlabel_smoothing: 0", "dpo", "use_dora: true"),
        ("loss_type: simpo", "cpo", "cpo_alpha"),
        ("completion_only_loss: false", "sft", "completion_only_loss: false"),
        ("num_generations: 4", "sft", "is --trainer sft right?"),
        ("lora_target_modules: .*proj", "sft", "not the pattern"),
    ],
)
def test_what_would_not_work_as_in_trl_is_marked(project, extra, trainer, note):
    group = "\nnum_generations: 2" if trainer == "grpo" else ""
    (marked,) = to_fix(TRL + extra + group, f"--trainer={trainer}")
    assert note in marked


def test_the_names_and_keys_of_trls_scripts(project):
    ours, left = convert(
        TRL
        + """
model_revision: 0123456
env: {HF_TOKEN: hf_private}
datasets:
  - {path: org/set, name: main, split: "train[:9]", fraction: 3}
  - {path: json, data_files: rows.jsonl, fraction: 1}
eval_strategy: steps
test_split_size: 0.1
num_generations: 2
max_completion_length: 1280
reward_funcs: [get_soft_overlong_punishment, accuracy_reward]
reward_weights: [1, 2]
""",
        "--trainer=grpo",
    )
    config = ray_rlhf.load_config("ours.yaml")
    assert [(s.path, s.subset, s.split, s.weight) for s in config.data.train] == [
        ("org/set", "main", "train[:9]", 3),
        (str(project / "rows.jsonl"), None, None, 1),
    ]
    assert [(r.type, r.column, r.weight) for r in config.rewards] == [("math", "solution", 2)]
    wanted = {"model.revision": "0123456", "algorithm.overlong_tokens": 256}
    assert ours.items() >= (wanted | {"data.eval_fraction": 0.1}).items()
    assert "env.HF_TOKEN" in left and "hf_private" not in Path("ours.yaml").read_text()


@pytest.mark.parametrize(
    ("extra", "trainer", "wanted"),
    [
        ("", "sft", (None, None, None)),
        ("max_length: null", "dpo", (None, None, None)),
        ("max_seq_length: 64", "sft", (64, 64, "right")),
        ("max_length: 64\ntruncation_mode: keep_end", "dpo", (64, 64, "left")),
        ("max_length: 64\nmax_prompt_length: 16", "kto", (16, 64, "left")),
        ("max_length: 64", "reward", (64, 64, "drop")),
    ],
)
def test_rows_are_cut_only_as_the_file_asks(project, extra, trainer, wanted):
    ours, _ = convert(TRL + extra, f"--trainer={trainer}")
    names = "max_prompt_tokens", "max_response_tokens", "truncate"
    assert tuple(ours.get(f"data.{name}") for name in names) == wanted


@pytest.mark.parametrize(
    ("extra", "wanted"),
    [
        ("loss_type: ipo\nadam_beta2: 0.95", {"name": "dpo", "loss": "ipo"}),
        ("loss_type: simpo\ncpo_alpha: 0\nsimpo_gamma: 1", {"name": "dpo", "simpo_gamma": 1}),
        ("undesirable_weight: 2", {"name": "kto", "undesirable_weight": 2}),
        ("loss_type: dr_grpo", {"aggregation": "constant"}),
        ("loss_type: cispo\nepsilon_high: 4", {"loss": "cispo", "cispo_cap": 4}),
        ("loss_type: sapo\nsapo_temperature_neg: 2", {"loss": "sapo", "sapo_tau_negative": 2}),
        (
            "loss_type: grpo\nimportance_sampling_level: sequence\nentropy_coef: 0.1",
            {"loss": "gspo", "aggregation": "sequence", "entropy_coef": 0.1},
        ),
    ],
)
def test_trls_losses_become_our_options(project, extra, wanted):
    online = "" if "name" in wanted else "\nnum_generations: 2\nreward_funcs: [a.b]"
    ours, left = convert(TRL + extra + online)
    assert {name: ours[f"algorithm.{name}"] for name in wanted} == wanted
    assert left == {"logging_steps"}


def test_quoted_numbers_and_yamls_other_flags_mean_what_they_mean_to_trl(project):
    given = TRL.replace("size: 2", "size: '2'") + "use_peft: no\ntrust_remote_code: On\nseed: 010"
    ours, _ = convert(given, "--trainer=sft")
    assert (ours["train.batch_size"], ours["lora"], ours["seed"]) == (4, None, 8)
    assert ours["model.trust_remote_code"] is True


def test_a_trlx_target_that_had_no_effect_is_left_out(project):
    ours, left = convert(PPO.replace("0.001", "0").replace("target: null", "target: 6"))
    assert "algorithm.kl_target" not in ours and "method.target" in left


def test_trlx_ilql_trains(project, gpt2):
    ours, left = convert(ILQL)
    assert (ours["algorithm.decode_beta"], ours["train.schedule"]) == (4, "cosine")
    assert left == {"train.epochs", "method.gen_kwargs.beta"}
    own = [f"model.name={gpt2}", "data.train=rows.jsonl", "cluster.inline=true"]
    assert len(kit.json_lines(ray_rlhf.train("ours.yaml", own) / "metrics.jsonl")) == 2


def test_llm_qlora_trains(project, gpt2):
    ours, left = convert(QLORA)
    assert (ours["model.quantization"], ours["model.double_quantization"]) == ("nf4", True)
    assert left == {"trainer.logging_steps", "model_output_dir"}
    turns = [{"from": "human", "value": "what"}, {"from": "gpt", "value": "good"}]
    kit.write_lines(project / "chats.jsonl", [{"conversations": turns}] * 4)
    own = [f"model.name={gpt2}", "data.train=chats.jsonl", "cluster.inline=true"]
    assert "### BOT:" in kit.command("data", "ours.yaml", *own).stdout
    run = ray_rlhf.train("ours.yaml", own)
    assert run == project / "outputs/mine" and len(kit.json_lines(run / "metrics.jsonl")) == 2


def test_a_trlx_sweep_runs(project):
    _, left = convert(SWEEP)
    assert {key.rpartition(".")[0] for key in left} == {"method.init_kl_coef", "train.save_best"}
    folder = ray_rlhf.sweep("ours.yaml", ["base=tiny.yaml", "cluster.inline=true"])
    rows = kit.csv_rows(folder / "trials.csv")
    assert [1e-6 <= float(row["train.learning_rate"]) <= 1e-3 for row in rows] == [True, True]


@pytest.mark.parametrize("seed", range(12))
def test_any_unknown_setting_is_listed_and_stays_a_comment(project, seed):
    rng, theirs = (
        random.Random(seed),
        yaml.safe_load([ILQL, QLORA, SWEEP, TRL + TRL_GRPO][seed % 4]),
    )
    expected, _ = convert(json.dumps(theirs))
    text = "".join(rng.choices(["\n", "\r", "\u2028", "\x85", "seed: 1", "#", "'", "é"], k=6))
    section = rng.choice([theirs, *(one for one in theirs.values() if isinstance(one, dict))])
    section[f"unheard{text}"] = text
    ours, left = convert(json.dumps(theirs))
    assert ours == expected and any("unheard" in key for key in left)


@pytest.mark.parametrize(
    "text", ["model: {name: x}", "base_model: x", "import trlx\nx = {", "", "[1]"]
)
def test_another_kind_of_file_is_told_the_kinds(project, text):
    message = refusal(text)
    kinds = "TRL", "axolotl", "LLaMA-Factory", "trlx", "llm_qlora"
    assert all(f"{kind} config" in message for kind in kinds)
