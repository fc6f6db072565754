# PPO on an encoder-decoder: flan-t5-small learns to write positive reviews.
model:
  name: google/flan-t5-small
  num_layers_unfrozen: 4
lora:
  rank: 8
data:
  train: data/prompts_train.jsonl
  eval: data/prompts_eval.jsonl
  prompt_template: "Write a review that begins: {prompt}"
algorithm:
  name: ppo
rollout:
  max_new_tokens: 24
rewards:
  - type: model
    id: sentiment
    name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
train:
  steps: 20
  learning_rate: 1.0e-3
