# GRPO on a 4-bit 7B model, which samples and learns on one GPU. It has never run on a GPU.
model:
  name: Qwen/Qwen2.5-7B-Instruct
  quantization: nf4
  double_quantization: true
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main}
  system_prompt: "Solve the problem step by step. End with a line of the form #### <number>."
algorithm:
  name: grpo
rollout:
  max_new_tokens: 384
rewards:
  - type: math
train:
  steps: 300
  learning_rate: 5.0e-5
eval:
  every: 50
  temperature: 0
learner:
  activations: recompute
