# DAPO on the demo's task: a higher upper clip, dynamic sampling and no KL penalty.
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
  clip_high: 0.28
  minibatch_size: 32
  dynamic_sampling: true
  # Where responses should end, also set overlong_tokens to a fifth of rollout.max_new_tokens.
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
