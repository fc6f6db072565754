# Which rank, alpha, depth and learning rate improve distilgpt2 the most within a KL of 8?
base: demo
settings:
  train.steps: 24
  train.batch_size: 32
  eval.every: 4
  eval.max_rows: 64
metric: eval/reward
max_kl: 8
trials: 16
space:
  lora.rank: {choice: [1, 4, 16]}
  lora.alpha: {choice: [8, 32]}
  model.num_layers_unfrozen: {choice: [1, 2, -1]}
  train.learning_rate: {loguniform: [3.0e-4, 5.0e-3]}
