output_dir: run
model: {name: ./base, dtype: float32}
lora: {rank: 2}
data: {train: prompts.jsonl, eval_fraction: 0.25}
algorithm: {name: grpo}
rollout: {max_new_tokens: 4, samples_per_prompt: 2}
rewards: [{type: function, path: "reward.py:vowels"}]
train: {steps: 2, batch_size: 8, log_samples: 1}
cluster: {inline: true}
