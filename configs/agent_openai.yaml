# The calculator task for an agent with its own loop, on the OpenAI client: pip install openai
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: envs/tools.jinja  # SmolLM2's own shows no tools
lora:
  rank: 16
data:
  eval: data/calculator_eval.jsonl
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
    env: {tools: [envs/calculator.py:calculator], max_turns: 3}  # shows the rows its schema
    algorithm: {name: sft}
    train: {steps: 6, batch_size: 14, learning_rate: 1.0e-3}
  grpo:
    model: {adapter: sft}
    data: {train: data/calculator_train.jsonl}
    env: {agent: envs/openai_agent.py:solve}
    algorithm: {name: grpo, kl_coef: 0}
    rollout: {samples_per_prompt: 4}
    train: {steps: 24, batch_size: 64, learning_rate: 3.0e-4}
