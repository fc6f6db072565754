model:
  name: openai-community/gpt2
  num_layers_unfrozen: 2
lora:
  rank: 8
  alpha: 32
algorithm:
  name: grpo
  epochs: 1
  minibatch_size: 64
rollout:
  max_new_tokens: 24
  samples_per_prompt: 8
rewards:
  - type: model
    name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
train:
  batch_size: 64
  learning_rate: 1.0e-4
