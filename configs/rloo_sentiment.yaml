# RLOO: gpt2 learns to finish reviews on a positive note.
model:
  name: openai-community/gpt2
  num_layers_unfrozen: 2
lora:
  rank: 8
data:
  train: data/prompts_train.jsonl
  eval: data/prompts_eval.jsonl
algorithm:
  name: rloo
  kl_coef: 0.02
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
