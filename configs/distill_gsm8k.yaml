# On-policy distillation: a 135M model learns to answer maths problems as a 360M one does.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main}
algorithm:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
rollout:
  max_new_tokens: 48
train:
  steps: 20
  batch_size: 16
  learning_rate: 6.0e-4
  schedule: linear
eval:
  max_rows: 128
  every: 20
