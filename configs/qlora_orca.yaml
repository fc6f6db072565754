# QLoRA on Orca-style questions and answers. It needs a GPU, but has never run on one.
model:
  name: Qwen/Qwen2.5-7B
  quantization: nf4
  double_quantization: true
data:
  train: Open-Orca/OpenOrca
  eval_fraction: 0.01
algorithm:
  name: sft
train:
  steps: 5000
  batch_size: 16
  learning_rate: 2.0e-4
  warmup_steps: 100
eval:
  every: 200
learner:
  activations: recompute
