# A calculator agent: a short SFT on tool calls, and then GRPO on whole episodes.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: envs/tools.jinja  # SmolLM2's own shows no tools
lora:
  rank: 16
data:
  eval: data/calculator_eval.jsonl
env:
  tools: [envs/calculator.py:calculator]
  max_turns: 3
rollout:
  max_new_tokens: 56
rewards:
  - type: math
eval:
  temperature: 0
  max_rows: 192
  every: 12

stages:
  sft:
    data: {train: data/calculator_calls.jsonl}
    algorithm: {name: sft}
    train: {steps: 6, batch_size: 14, learning_rate: 1.0e-3}
  grpo:
    model: {adapter: sft}
    data: {train: data/calculator_train.jsonl}
    algorithm: {name: grpo, kl_coef: 0}
    rollout: {samples_per_prompt: 4}
    train: {steps: 24, batch_size: 64, learning_rate: 3.0e-4}
