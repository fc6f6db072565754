"""Our loss and adapter gradient beside those of TRL's own trainers, on the same tokens and weights.

    python benchmarks/trl_losses.py [MODEL]

It needs the `trl` package. Our learner first trains for a while, so the update that is compared is
off-policy, and the policy is away from its reference. Everything is float32.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import datasets
import peft
import torch
import transformers as hf
import trl
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

from ray_rlhf import load_config
from ray_rlhf.config.to_specs import learner_spec
from ray_rlhf.core.records import Prompt, Response, Sample, Tokens, TrainingExample
from ray_rlhf.models.loading.saving import save_result
from ray_rlhf.planning.auto import resolve
from ray_rlhf.training.learner import Learner

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMIT, GROUP, TOLERANCE = 16, 4, 1e-4
PROMPTS = ["The film was", "After two hours at the table, we thought the food"]
RESPONSES = [
    [" great.", " a waste of an evening, and far too long.", " fine, I suppose.", " moving"],
    [" was cold.", " deserved every one of its stars, and more.", " bland", " was worth the wait."],
]
SCORES = [1.0, 0.0, 0.4, 0.9, 0.1, 1.0, 0.2, 0.7]
GSPO = {"loss": "gspo", "aggregation": "sequence"}
THEIR_GSPO = {"loss_type": "grpo", "importance_sampling_level": "sequence"}
# Our settings, and TRL's. The clips of GSPO's paper would clip every sample here.
ONLINE = {
    "GRPO": ({"aggregation": "sequence", "kl_coef": 0.04}, {"loss_type": "grpo", "beta": 0.04}),
    "DAPO": ({"clip_high": 0.28}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "Dr. GRPO": ({"aggregation": "constant", "scale_advantages": False}, {"loss_type": "dr_grpo"}),
    "GSPO": (GSPO | {"clip": 0.1}, THEIR_GSPO | {"epsilon": 0.1}),
    "CISPO": ({"loss": "cispo", "cispo_cap": 1.2}, {"loss_type": "cispo", "epsilon_high": 1.2}),
    "SAPO": ({"loss": "sapo", "aggregation": "sequence"}, {"loss_type": "sapo"}),
    "entropy bonus": ({"entropy_coef": 0.05}, {"loss_type": "dapo", "entropy_coef": 0.05}),
}
SHARED = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}
SHARED |= {"disable_dropout": True, "per_device_train_batch_size": len(SCORES)}


def our_config(algorithm):
    settings = {
        "model": {"name": MODEL},
        "lora": {"rank": 8},
        "algorithm": algorithm,
        "rollout": {"max_new_tokens": LIMIT, "samples_per_prompt": GROUP},
        "train": {"batch_size": len(SCORES), "learning_rate": 2e-4, "max_grad_norm": None},
        "learner": {"zero_stage": 0, "micro_batch_tokens": 40},
    }
    return resolve(load_config(settings), rows=8, cuda=False, native_bfloat16=False, gpus=0)[0]


def watch(learner, folder):
    """Returns a list that gets the gradient of each update. The weights go into `folder`."""
    engine, gradients = learner.engine, []
    step, adapter = engine.step, engine.model.adapters["policy"]

    def watched(*arguments, **options):
        save_result(engine.model, folder / str(len(gradients)))
        gradients.append(
            {
                (path, name): getattr(weights, name).grad.clone()
                for path, weights in adapter.items()
                for name in ("lora_A", "lora_B")
            }
        )
        return step(*arguments, **options)

    engine.step = watched
    return gradients


def their_trainer(kind, config, folder, rows, **more):
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    base = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, folder / "0", is_trainable=True)
    data = datasets.Dataset.from_list(rows)
    trainer = kind(model, args=config, train_dataset=data, processing_class=tokenizer, **more)
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def compare(name, trainer, inputs, folder, gradients, loss, note):
    """TRL's loss and gradient at the weights of our last update."""
    weights = load_file(folder / str(len(gradients) - 1) / "adapter_model.safetensors")
    peft.set_peft_model_state_dict(trainer.model, weights)
    theirs = trainer.compute_loss(trainer.model.train(), inputs)
    theirs.backward()
    layers = trainer.model.base_model.model
    ours = torch.cat([one.flatten() for one in gradients[-1].values()])
    wanted = torch.cat(
        [
            getattr(layers.get_submodule(path), part).default.weight.grad.flatten()
            for path, part in gradients[-1]
        ]
    )
    gaps = abs(loss - theirs.item()), ((ours - wanted).norm() / wanted.norm()).item()
    print(f"| {name} | {loss:.6f} | {theirs.item():.6f} | {gaps[1]:.1e} | {note} |", flush=True)
    return max(gaps) < TOLERANCE


def padded(rows, side):
    ids = [torch.tensor(row) for row in rows]
    return [pad_sequence(one, True, 0, side) for one in (ids, [*map(torch.ones_like, ids)])]


def online(name, folder):
    ours, theirs = ONLINE[name]
    encode = hf.AutoTokenizer.from_pretrained(MODEL).encode
    samples = [
        Sample(Prompt(prompt, encode(prompt)), Response(ids, [0.0] * len(ids), "", True))
        for prompt, responses in zip(PROMPTS, RESPONSES, strict=True)
        for ids in map(encode, responses)
    ]
    learner = Learner(learner_spec(our_config({"name": "grpo", "kl_coef": 0, "epochs": 3} | ours)))
    gradients, update, updates = watch(learner, folder), learner.engine.update, []

    def watched_update(*given, **options):
        metrics, norm = update(*given, **options)
        updates.append(metrics)
        return metrics, norm

    learner.engine.update = watched_update
    learner.learn(samples, SCORES)
    learner.engine.close()

    options = {"num_generations": GROUP, "max_completion_length": LIMIT} | SHARED | theirs
    config = trl.GRPOConfig(folder / "trl", use_bias_correction_kl=False, **options)
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    trainer = their_trainer(trl.GRPOTrainer, config, folder, rows, reward_funcs=lambda **_: SCORES)
    prompt_ids, prompt_mask = padded([one.prompt.ids for one in samples], "left")
    ids, mask = padded([one.response.ids for one in samples], "right")
    whole = torch.cat([prompt_ids, ids], 1), torch.cat([prompt_mask, mask], 1)
    with torch.no_grad():
        old = trainer._get_per_token_logps_and_entropies(trainer.model, *whole, ids.shape[1])[0]
    groups = torch.tensor(SCORES).view(-1, GROUP)
    advantages = groups - groups.mean(1, keepdim=True)
    if ours.get("scale_advantages", True):
        advantages /= groups.std(1, keepdim=True) + 1e-4
    inputs = {
        "prompt_ids": prompt_ids,
        "prompt_mask": prompt_mask,
        "completion_ids": ids,
        "completion_mask": mask,
        "advantages": advantages.flatten(),
        "old_per_token_logps": old,
        "ref_per_token_logps": old,
        "num_items_in_batch": mask.sum(),
    }
    clipped = updates[-1].get("policy/clip_fraction")
    note = "" if clipped is None else f"{clipped:.0%} of the tokens clipped"
    return compare(name, trainer, inputs, folder, gradients, updates[-1]["loss"], note)


def offline(name, folder):
    texts = [text for responses in RESPONSES for text in responses]
    prompts = [f"Review {number}. {PROMPTS[number // GROUP]}" for number in range(len(texts))]
    if name == "KTO":
        weights = {"desirable_weight": 1.0, "undesirable_weight": 0.4}
        algorithm, kind = {"name": "kto"} | weights, trl.KTOTrainer
        config = trl.KTOConfig(folder / "trl", **weights, **SHARED)
        rows = [
            {"prompt": prompt, "completion": text, "label": score > 0.3}
            for prompt, text, score in zip(prompts, texts, SCORES, strict=True)
        ]
    else:
        loss = {"DPO": "sigmoid", "IPO": "ipo"}[name]
        algorithm, kind = {"name": "dpo", "loss": loss}, trl.DPOTrainer
        config = trl.DPOConfig(folder / "trl", loss_type=loss, **SHARED)
        rows = [
            {"prompt": prompt, "chosen": texts[number], "rejected": texts[number - 1]}
            for number, prompt in enumerate(prompts)
        ]
    learner = Learner(learner_spec(our_config(algorithm)))
    save_result(learner.model, folder / "0")
    trainer = their_trainer(kind, config, folder, rows)
    examples = []
    for number, row in enumerate(trainer.train_dataset):  # TRL's own tokens
        prompt, parts = row["prompt_ids"], ("completion_ids", "chosen_ids", "rejected_ids")
        whole = [prompt + row[part] for part in parts if part in row]
        sequences = [Tokens(ids, [(len(prompt), len(ids))]) for ids in whole]
        examples.append(TrainingExample(number, sequences, float(row.get("label", 0))))
    gradients = watch(learner, folder)
    *_, last = [learner.learn_examples(examples) for _ in range(4)]
    learner.engine.close()
    inputs = trainer.data_collator(list(trainer.train_dataset))
    note = f"baseline {last['baseline']:.2f}" if name == "KTO" else ""
    return compare(name, trainer, inputs, folder, gradients, last["loss"], note)


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    print("| method | our loss | TRL's | relative gap of the gradient | |")
    agreed = []
    for name in (*ONLINE, "DPO", "IPO", "KTO"):
        with TemporaryDirectory() as folder:
            agreed.append((online if name in ONLINE else offline)(name, Path(folder)))
    sys.exit(0 if all(agreed) else f"a gap is above {TOLERANCE}")
