# GRPO on a 70B model with eight 80 GB GPUs, which ZeRO-3 and vLLM use in turns. Needs `make vllm`.
# It has never run on a GPU. Only its learner's memory has been counted, on the meta device.
model:
  name: meta-llama/Llama-3.3-70B-Instruct
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main}
  system_prompt: "Solve the problem step by step. End with a line of the form #### <number>."
algorithm:
  name: grpo
rollout:
  max_new_tokens: 384
  engine: vllm
  vllm: {tensor_parallel: 8}
rewards:
  - type: math
train:
  steps: 300
  batch_size: 256
  learning_rate: 2.0e-5
eval:
  every: 50
  temperature: 0
learner:
  workers: 8
  zero_stage: 3
