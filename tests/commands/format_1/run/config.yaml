# The settings of this ray-rlhf run, resolved. `ray-rlhf train` accepts this file.
seed: 0
output_dir: run
model:
  name: ../base
  adapter: null
  num_layers_unfrozen: 1
  dtype: float32
  chat_template: null
  headers: null
  eos_token: null
  trust_remote_code: false
lora:
  rank: 2
  alpha: 32.0
  scaling: linear
  targets: all
  dropout: 0.0
  init: default
data:
  train: ../prompts.jsonl
  eval: null
  eval_fraction: null
  format: auto
  columns: {}
  system_prompt: null
  prompt_template: null
  chat_template_kwargs: {}
  max_prompt_tokens: 1024
  max_response_tokens: 1024
  truncate: left
  answer_phrase: null
  chunk_chars: 2000
  chunk_overlap: 0
  chunk_prefix: ''
algorithm:
  name: ppo
  epochs: 1
  minibatch_size: 4
  kl_coef: 0.02
  kl_target: 0.1
  kl_horizon: 10000
  clip: 0.2
  clip_high: null
  importance_clip: 2.0
  score_clip: null
  scale_scores: true
  missing_eos_penalty: 0.0
  mask_truncated: false
  gamma: 1.0
  lam: 0.95
  value_clip: 0.2
  value_coef: 0.1
  critic: shared
  critic_init: null
  critic_warmup_steps: 0
rollout:
  workers: 1
  gpus: 0.0
  max_new_tokens: 4
  temperature: 1.0
  top_p: null
  top_k: null
  stop: []
  samples_per_prompt: 1
  max_staleness: 1
  chunk_size: 64
  cache_gb: 1.0
rewards:
- type: function
  id: vowels
  weight: 1.0
  eval_only: false
  timeout: 300.0
  path: ../reward.py:vowels
  args: {}
train:
  steps: 2
  epochs: null
  batch_size: 8
  learning_rate: 0.003
  schedule: constant
  warmup_steps: 0
  weight_decay: 0.0
  max_grad_norm: 1.0
  log_samples: 1
  checkpoint_every: 10
  keep_checkpoints: 2
  resume: true
eval:
  every: 10
  max_rows: 256
  temperature: 1.0
scorer:
  workers: 1
  gpus: 0.0
learner:
  workers: 1
  gpus: 0.0
  zero_stage: 2
  offload: none
  micro_batch_tokens: 512
cluster:
  address: null
  inline: true
  max_restarts: 5
  wait_seconds: 3600.0
