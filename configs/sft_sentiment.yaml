# SFT: distilgpt2 imitates the chosen endings of some reviews.
model:
  name: distilbert/distilgpt2
  num_layers_unfrozen: 2
lora:
  rank: 8
  dropout: 0.05
data:
  train: data/pairs.jsonl
  eval_fraction: 0.2
algorithm:
  name: sft
rollout:
  max_new_tokens: 24
train:
  steps: 30
  batch_size: 32
  learning_rate: 1.0e-3
