model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  rank: 8
  alpha: 32
algorithm:
  name: grpo
  epochs: 1
  minibatch_size: 32
rollout:
  max_new_tokens: 96
  samples_per_prompt: 8
rewards:
  - type: math
train:
  batch_size: 32
  learning_rate: 1.0e-4
