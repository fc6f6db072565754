# ILQL: distilgpt2 learns from good and bad reviews with scores, and is guided towards the good.
# The reward below only evaluates it.
model:
  name: distilbert/distilgpt2
  num_layers_unfrozen: 2
lora:
  rank: 8
data:
  train: data/scored.csv
  eval: data/prompts_eval.jsonl
algorithm:
  name: ilql
  polyak: 0.5  # a score has to reach the first token within a few dozen updates
  decode_beta: 8
rollout:
  max_new_tokens: 24
rewards:
  - type: model
    id: sentiment
    name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
train:
  steps: 60
  batch_size: 32
  learning_rate: 1.0e-3
  schedule: cosine  # the Q heads settle as the rate falls
eval:
  every: 30
