# QLoRA on ShareGPT-style conversations. It needs a GPU, but has never run on one.
model:
  name: Qwen/Qwen2.5-7B
  quantization: nf4
  double_quantization: true
data:
  train: cognitivecomputations/wizard_vicuna_70k_unfiltered
  eval_fraction: 0.01
algorithm:
  name: sft
train:
  batch_size: 16
  learning_rate: 2.0e-4
  warmup_steps: 100
eval:
  every: 200
learner:
  activations: recompute
