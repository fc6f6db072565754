# KTO: distilgpt2 learns from good and bad endings. Here each pair gives one of each.
model:
  name: distilbert/distilgpt2
  num_layers_unfrozen: 2
lora:
  rank: 8
data:
  train: data/pairs.jsonl
  eval_fraction: 0.2
algorithm:
  name: kto
  beta: 0.1
rollout:
  max_new_tokens: 24
train:
  steps: 30
  batch_size: 32
  learning_rate: 1.0e-3
