# benchmarks/random_walks.py supplies the model and the data.
lora: null
algorithm: {name: ilql, tau: 0.8, polyak: 0.1}
rollout: {max_new_tokens: 9}
train:
  steps: 300
  batch_size: 100
  learning_rate: 1.0e-3
  schedule: cosine
  warmup_steps: 10
  weight_decay: 10  # or the model learns each walk by heart, and joins no two of them
eval: {temperature: 0}
learner: {micro_batch_tokens: 1200}
