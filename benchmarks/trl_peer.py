"""Give TRL the work that a ray-rlhf config describes, and print its step times as JSON.

TRL runs without gradient checkpointing or saving, which is its fastest. Its PPO cannot take a
reward model with another tokenizer, so there it scores with a tiny model that costs next to
nothing. Its PPO always has a separate critic; that trains the same top blocks as the policy.
"""

import json
import sys
import tempfile
import time
from itertools import pairwise

import datasets
import peft
import torch
import transformers as hf

import ray_rlhf
from ray_rlhf.data.rows import read_rows
from ray_rlhf.hardware import peak_memory

MICRO_BATCH = 16


class StepEnds(hf.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        self.times.append(time.perf_counter())


class Peer:
    def __init__(self, config, scratch):
        self.config, self.dtype = config, getattr(torch, config.model.dtype)
        self.prompts = [row.values["prompt"] for row in read_rows(config.data.train, ("train",))]
        self.policy = hf.AutoModelForCausalLM.from_pretrained(config.model.name, dtype=self.dtype)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(config.model.name, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.top = list(range(self.policy.config.n_layer))[-config.model.num_layers_unfrozen :]
        self.lora = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=config.lora.rank,
            lora_alpha=config.lora.alpha,
            target_modules=["c_attn", "c_proj", "c_fc"],
            fan_in_fan_out=True,
            layers_pattern="h",
            layers_to_transform=self.top,
        )
        self.arguments = {
            "output_dir": scratch,
            "learning_rate": config.train.learning_rate,
            "temperature": config.rollout.temperature,
            "per_device_train_batch_size": MICRO_BATCH,
            "gradient_accumulation_steps": config.train.batch_size // MICRO_BATCH,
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
        rows = datasets.Dataset.from_dict({"input_ids": self.tokenizer(self.prompts).input_ids})
        return PPOTrainer(
            args=PPOConfig(
                total_episodes=config.train.steps * config.train.batch_size,
                num_ppo_epochs=config.algorithm.epochs,
                response_length=config.rollout.max_new_tokens,
                local_rollout_forward_batch_size=config.train.batch_size,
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

        config, reward = self.config, self.config.rewards[0]
        classify = hf.pipeline("text-classification", reward.name, dtype=self.dtype, top_k=None)

        def sentiment(prompts, completions, **_):
            texts = list(map(str.__add__, prompts, completions))
            results = classify(texts, batch_size=len(texts))
            return [{one["label"]: one["score"] for one in row}[reward.label] for row in results]

        return GRPOTrainer(
            model=self.policy,
            reward_funcs=sentiment,
            args=GRPOConfig(
                max_steps=config.train.steps,
                num_generations=config.group_size,
                max_completion_length=config.rollout.max_new_tokens,
                beta=config.algorithm.kl_coef,
                disable_dropout=True,
                **self.arguments,
            ),
            train_dataset=datasets.Dataset.from_dict({"prompt": self.prompts}),
            processing_class=self.tokenizer,
            peft_config=self.lora,
        )


if __name__ == "__main__":
    config, ends = ray_rlhf.load_config(sys.argv[1], sys.argv[2:]), StepEnds()
    with tempfile.TemporaryDirectory() as scratch:
        trainer = getattr(Peer(config, scratch), config.algorithm.name)()
        trainer.add_callback(ends)
        trainer.train()
    print(json.dumps({"seconds": [b - a for a, b in pairwise(ends.times)], **peak_memory()}))
