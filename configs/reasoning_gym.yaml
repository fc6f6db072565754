# GRPO on a task of reasoning-gym, which makes and scores the problems: pip install reasoning-gym
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  system_prompt: Reply with the answer alone.
  eval_fraction: 0.128
env:
  path: envs/reasoning_task.py:ReasoningTask
  args:
    task: chain_sum
    answer_pattern: '-?\d{1,3}\b'
    min_terms: 2
    max_terms: 2
    min_digits: 2
    max_digits: 2
  max_turns: 1
algorithm:
  name: grpo
  kl_coef: 0
rollout:
  max_new_tokens: 16
train:
  steps: 15
  batch_size: 32
  learning_rate: 5.0e-4
eval:
  every: 15
