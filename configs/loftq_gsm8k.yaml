# SFT on grade-school maths, from a LoftQ start on a 4-bit base, with compressed activations.
# The reward only evaluates it. It is untested at its full length.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  quantization: nf4
lora:
  rank: 64
  alpha: 16
  init: loftq
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main}
  prompt_template: "{question}\nThink step by step, and then give the final answer."
  answer_phrase: "The final answer is "
algorithm:
  name: sft
rollout:
  max_new_tokens: 256
rewards:
  - type: math
train:
  epochs: 3
  batch_size: 16
  schedule: cosine
  warmup_steps: 20
eval:
  every: 500
  temperature: 0
learner:
  activations: compress
