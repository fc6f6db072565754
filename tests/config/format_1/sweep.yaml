base:
  model: {name: base, dtype: float32}
  lora: {rank: 2}
  data: {train: rows.jsonl}
  algorithm: {name: sft}
  train: {steps: 2, log_samples: 0}
  cluster: {inline: true}
output_dir: sweep
metric: loss
search: random
scheduler: none
trials: 1
space:
  train.learning_rate: {choice: [0.01, 0.02]}
