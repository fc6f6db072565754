base:
  model: {name: base, dtype: float32}
  lora: {rank: 2}
  data: {train: train.jsonl, eval: rows.jsonl}
  algorithm: {name: sft}
  rollout: {max_new_tokens: 4}
  rewards: [{type: function, path: "reward.py:vowels"}]
  train: {steps: 2}
  cluster: {inline: true}
output_dir: sweep
search: random
scheduler: none
trials: 1
space:
  train.learning_rate: {choice: [0.01, 0.02]}
