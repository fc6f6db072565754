# A text game: GRPO teaches a small model to find a number from hints. The game makes its own data.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  eval_fraction: 0.128
env:
  path: envs/number_game.py:NumberGame
  args: {highest: 7}
  max_turns: 4
algorithm:
  name: grpo
  kl_coef: 0
rollout:
  max_new_tokens: 6
train:
  steps: 20
  batch_size: 32
  learning_rate: 5.0e-4
eval:
  every: 10
