# A reward model: distilgpt2 learns to score the chosen ending of a review above the rejected one.
model:
  name: distilbert/distilgpt2
  num_layers_unfrozen: 2
lora:
  rank: 8
data:
  train: data/pairs.jsonl
  eval_fraction: 0.2
algorithm:
  name: reward_model
train:
  steps: 30
  batch_size: 32
  learning_rate: 1.0e-3
