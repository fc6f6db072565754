# GRPO on grade-school maths, rewarded for the right final answer. A run of this length needs a GPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main}
  system_prompt: "Solve the problem step by step. End with a line of the form #### <number>."
algorithm:
  name: grpo
rollout:
  max_new_tokens: 256
rewards:
  - type: math
train:
  steps: 300
  learning_rate: 1.0e-4
eval:
  every: 50
  temperature: 0
