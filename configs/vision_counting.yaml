# Teach SmolVLM to count the red shapes in a picture, with GRPO. It needs no GPU.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false}  # 64 tokens for a picture, and not 1,088
data:
  train: data/shapes_train.parquet
  eval: data/shapes_eval.parquet
algorithm:
  name: grpo
  kl_coef: 0
rollout:
  max_new_tokens: 4
rewards:
  - type: math
train:
  steps: 40
  learning_rate: 2.0e-4
eval:
  temperature: 0
  max_rows: 200
  every: 20
