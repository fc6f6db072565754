# Train distilgpt2 to finish reviews on a positive note. It needs no GPU.
model:
  name: distilbert/distilgpt2
  num_layers_unfrozen: 2
lora:
  rank: 8
data:
  train: data/prompts_train.jsonl
  eval: data/prompts_eval.jsonl
algorithm:
  name: grpo
  kl_coef: 0.1
rollout:
  max_new_tokens: 24
rewards:
  - type: model
    id: sentiment
    name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
train:
  steps: 40
  learning_rate: 1.0e-3
