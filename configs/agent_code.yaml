# Code against tests: the model may try its code with the `python` tool, and hidden tests score it.
# It needs bubblewrap. The few tasks here show the format; train on your own.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: envs/tools.jinja  # leave this out for a model whose own template shows tools
data:
  train: data/code_tasks.jsonl
  eval_fraction: 0.25
  system_prompt: You may test code with the python tool. End with your function in a Python block.
env:
  tools: [python]
  max_turns: 3
algorithm:
  name: grpo
  kl_coef: 0
rollout:
  max_new_tokens: 160
rewards:
  - {type: code, column: tests}
train:
  steps: 20
  batch_size: 32
