# versus_trl.py adds the system prompt: three worked examples from GSM8K.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  rank: 8
  alpha: 32
algorithm:
  name: grpo
  epochs: 1
  minibatch_size: 16
  kl_coef: 0
rollout:
  max_new_tokens: 64
  samples_per_prompt: 4
rewards:
  - type: function
    path: "digits.py:share"
train:
  batch_size: 16
  learning_rate: 1.0e-4
