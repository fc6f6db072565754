model:
  name: openai-community/gpt2
  num_layers_unfrozen: 2
lora:
  rank: 8
  alpha: 32
algorithm:
  name: sft
train:
  batch_size: 16
  learning_rate: 1.0e-4
