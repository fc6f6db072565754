# GRPO on Qwen3.5-4B, a hybrid with recurrent layers, which samples and learns on one 24 GB GPU.
# It has never run on a GPU or with Qwen's weights. It has trained a tiny random Qwen3.5 on a CPU,
# and its memory has been counted at full size on the meta device.
# On a GPU, install the extra `hybrid` for the fused kernels.
model:
  name: Qwen/Qwen3.5-4B
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main}
  system_prompt: "Solve the problem step by step. End with a line of the form #### <number>."
  chat_template_kwargs: {enable_thinking: false}
algorithm:
  name: grpo
rollout:
  max_new_tokens: 512
rewards:
  - type: math
train:
  steps: 300
  batch_size: 64
  learning_rate: 2.0e-5
eval:
  every: 50
  temperature: 0
