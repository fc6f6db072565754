# GRPO on a 4-bit mixture of 30B, which samples and learns on one 24 GB GPU.
# It has never run on a GPU. Only its learner's memory has been counted, on the meta device.
model:
  name: Qwen/Qwen3-30B-A3B-Instruct-2507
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
  batch_size: 64
  learning_rate: 2.0e-5
eval:
  every: 50
  temperature: 0
