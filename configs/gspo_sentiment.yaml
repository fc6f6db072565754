# GSPO on the demo's task: one probability ratio for each whole response.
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
  kl_coef: 0  # As published. Against a classifier, the text then degrades into repeated praise.
  loss: gspo
  aggregation: sequence
  clip: 3.0e-4
  clip_high: 4.0e-4
  minibatch_size: 32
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
