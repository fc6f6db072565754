"""Give TRL the work that a ray-rlhf config describes, and print each step as JSON.

TRL gets the config's learning rate, seed and objective. It runs without gradient checkpointing or
saving, which is its fastest. Its PPO cannot take a reward model with another tokenizer, so there it
scores with a tiny model that costs next to nothing. Its PPO always has a separate critic; that
trains the same top blocks as the policy.
"""

import io
import json
import sys
import tempfile
import time

import datasets
import peft
import torch
import transformers as hf
from PIL import Image

import ray_rlhf
from ray_rlhf.config.user_code import import_callable
from ray_rlhf.data.rows import read_rows

MICRO_BATCHES = 4
LLAMA_LAYERS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
RESPONSE_TEMPLATE = {  # for configs/envs/tools.jinja
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "content": {"close": "<|im_end|>", "content": "text"},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
    },
}


class Steps(hf.TrainerCallback):
    """Prints each one's seconds, and what TRL logs of it."""

    def on_train_begin(self, *_, **__):
        self.began = time.perf_counter()

    def on_log(self, *_, logs, **__):
        if "train_runtime" not in logs:
            seconds = time.perf_counter() - self.began
            print("step", json.dumps(logs | {"time/step": seconds}), flush=True)
        self.began = time.perf_counter()


class Peer:
    def __init__(self, config, scratch):
        self.config, self.dtype = config, getattr(torch, config.model.dtype)
        self.rows = [row.values for row in read_rows(config.data.train, ("train",))]
        self.sees = "image" in self.rows[0]
        kind = hf.AutoModelForImageTextToText if self.sees else hf.AutoModelForCausalLM
        self.policy = kind.from_pretrained(config.model.name, dtype=self.dtype)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(config.model.name, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        depth = self.policy.config.get_text_config().num_hidden_layers
        unfrozen = config.model.num_layers_unfrozen
        self.top = list(range(0 if unfrozen == -1 else depth - unfrozen, depth))
        gpt2 = self.policy.config.model_type == "gpt2"
        self.lora = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=config.lora.rank,
            lora_alpha=config.lora.alpha,
            target_modules=["c_attn", "c_proj", "c_fc"] if gpt2 else LLAMA_LAYERS,
            fan_in_fan_out=gpt2,
            layers_to_transform=self.top if gpt2 or unfrozen != -1 else None,
        )
        if self.sees:  # the tower stays frozen, as ours does
            self.lora.target_modules = r".*text_model\..*_proj"
            self.tokenizer = hf.AutoProcessor.from_pretrained(
                config.model.name, padding_side="left", **config.model.processor
            )
        self.arguments = {
            "output_dir": scratch,
            "seed": config.seed,
            "learning_rate": config.train.learning_rate,
            "per_device_train_batch_size": config.train.batch_size // MICRO_BATCHES,
            "gradient_accumulation_steps": MICRO_BATCHES,
            "lr_scheduler_type": "constant",
            "logging_steps": 1,
            "gradient_checkpointing": False,
            "bf16": self.dtype == torch.bfloat16,
            "use_cpu": not torch.cuda.is_available(),
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        }

    def ppo(self):
        from trl.experimental.ppo import PPOConfig, PPOTrainer

        config, classifier = self.config, hf.GPT2ForSequenceClassification
        critic = classifier.from_pretrained(config.model.name, num_labels=1, dtype=self.dtype)
        for name, parameter in critic.transformer.named_parameters():
            parameter.requires_grad_(name.startswith(tuple(f"h.{index}." for index in self.top)))
        ids = self.tokenizer([row["prompt"] for row in self.rows]).input_ids
        rows = datasets.Dataset.from_dict({"input_ids": ids})
        return PPOTrainer(
            args=PPOConfig(
                total_episodes=config.train.steps * config.train.batch_size,
                num_ppo_epochs=config.algorithm.epochs,
                response_length=config.rollout.max_new_tokens,
                local_rollout_forward_batch_size=config.train.batch_size,
                temperature=config.rollout.temperature,
                kl_coef=config.algorithm.kl_coef,
                num_sample_generations=0,
                **self.arguments,
            ),
            processing_class=self.tokenizer,
            model=self.policy,
            ref_model=None,
            reward_model=classifier(hf.GPT2Config(n_layer=1, n_head=1, n_embd=8, num_labels=1)).to(
                self.dtype
            ),
            value_model=critic,
            train_dataset=rows,
            eval_dataset=rows.take(1),
            peft_config=self.lora,
        )

    def grpo(self):
        from trl import GRPOConfig, GRPOTrainer

        config, rows = self.config, self.rows
        if "question" in rows[0]:
            system = config.data.system_prompt
            before = [{"role": "system", "content": system}] if system else []
            rows = [
                row | {"prompt": [*before, {"role": "user", "content": row["question"]}]}
                for row in rows
            ]
        if self.sees:
            rows = [
                row
                | {"prompt": [{"role": "user", "content": row["prompt"]}]}
                | {"image": Image.open(io.BytesIO(row["image"]["bytes"])).convert("RGB")}
                for row in rows
            ]
        longest, episodes = config.rollout.max_new_tokens, {}
        if config.env:
            rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
            self.tokenizer.response_template = RESPONSE_TEMPLATE
            episodes["max_tool_calling_iterations"] = config.env.max_turns - 1
            # Its limit is on the whole episode and on each turn. This fits a call and an answer.
            longest += 32
        return GRPOTrainer(
            model=self.policy,
            tools=config.env and [import_callable(path) for path in config.env.tools],
            reward_funcs=self._reward(),
            args=GRPOConfig(
                max_steps=config.train.steps,
                num_generations=config.group_size,
                max_completion_length=longest,
                temperature=config.rollout.temperature,
                beta=config.algorithm.kl_coef,
                # Our objective: the mean over the batch's tokens, with the plain k3 penalty.
                loss_type="dapo",
                use_bias_correction_kl=False,
                disable_dropout=True,
                **episodes,
                **self.arguments,
            ),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=self.tokenizer,
            peft_config=self.lora,
        )

    def sft(self):
        from trl import SFTConfig, SFTTrainer

        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in self.rows]
        return self._offline(SFTTrainer, SFTConfig, rows)

    def dpo(self):
        from trl import DPOConfig, DPOTrainer

        return self._offline(DPOTrainer, DPOConfig, self.rows)

    def _offline(self, trainer, settings, rows):
        self.tokenizer.padding_side = "right"
        for module in self.policy.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        return trainer(
            model=self.policy,
            args=settings(max_steps=self.config.train.steps, **self.arguments),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=self.tokenizer,
            peft_config=self.lora,
        )

    def _reward(self):
        reward = self.config.rewards[0]
        if reward.type == "math":
            return right_answer
        if reward.type == "function":
            function = reward.find()
            return lambda completions, **_: function(list(map(text_of, completions)))
        classify = hf.pipeline("text-classification", reward.name, dtype=self.dtype, top_k=None)

        def sentiment(prompts, completions, **_):
            texts = list(map(str.__add__, prompts, completions))
            results = classify(texts, batch_size=len(texts))
            return [{one["label"]: one["score"] for one in row}[reward.label] for row in results]

        return sentiment


def text_of(completion):
    return completion if isinstance(completion, str) else completion[-1]["content"]


def right_answer(completions, answer, **_):
    pairs = zip(completions, answer, strict=True)
    return [float(text_of(reply).rstrip(".").endswith(gold.split()[-1])) for reply, gold in pairs]


if __name__ == "__main__":
    config = ray_rlhf.load_config(sys.argv[1], sys.argv[2:])
    hf.set_seed(config.seed)
    with tempfile.TemporaryDirectory() as scratch:
        trainer = getattr(Peer(config, scratch), config.algorithm.name)()
        trainer.add_callback(Steps())
        trainer.train()
