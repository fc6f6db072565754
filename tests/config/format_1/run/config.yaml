# The settings of this ray-rlhf run, resolved. `ray-rlhf train` accepts this file.
seed: 0
output_dir: run
model:
  name: FOLDER/base
  revision: null
  adapter: null
  num_layers_unfrozen: -1
  dtype: float32
  quantization: none
  double_quantization: false
  quantize_experts: auto
  chat_template: null
  headers: null
  eos_token: null
  trust_remote_code: false
lora:
  rank: 2
  alpha: 32.0
  scaling: linear
  targets: all
  expert_rank: null
  dropout: 0.0
  init: default
  loftq_rounds: 5
  calibration_rows: 32
  init_from: null
data:
  train: FOLDER/prompts.jsonl
  eval: null
  eval_fraction: 0.25
  eval_sets: {}
  format: auto
  columns: {}
  system_prompt: null
  prompt_template: null
  chat_template_kwargs: {}
  template_date: null
  max_prompt_tokens: 1024
  max_response_tokens: 1024
  truncate: left
  answer_phrase: null
  chunk_chars: 2000
  chunk_overlap: 0
  chunk_prefix: ''
algorithm:
  name: grpo
  epochs: 1
  minibatch_size: 8
  kl_coef: 0.02
  kl_target: null
  kl_horizon: 10000
  loss: clip
  aggregation: token
  entropy_coef: 0.0
  clip: 0.2
  clip_high: null
  cispo_cap: 5.0
  sapo_tau_positive: 1.0
  sapo_tau_negative: 1.05
  importance: auto
  importance_clip: 2.0
  importance_floor: 0.5
  dynamic_sampling: false
  dynamic_rounds: 3
  overlong_tokens: 0
  score_clip: null
  scale_scores: false
  missing_eos_penalty: 0.0
  mask_truncated: false
  scale_advantages: true
rollout:
  workers: 1
  gpus: 0.0
  engine: native
  vllm:
    command: vllm
    urls: []
    tensor_parallel: 1
    args: []
  max_new_tokens: 4
  temperature: 1.0
  top_p: null
  top_k: null
  stop: []
  samples_per_prompt: 2
  max_staleness: 0
  chunk_size: 64
  compile: auto
  cache_gb: 1.0
env: null
rewards:
- type: function
  id: vowels
  weight: 1.0
  eval_only: false
  timeout: 300.0
  path: FOLDER/reward.py:vowels
  args: {}
train:
  steps: 2
  epochs: null
  batch_size: 8
  learning_rate: 0.003
  schedule: constant
  warmup_steps: 0
  weight_decay: 0.0
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_epsilon: 1.0e-08
  max_grad_norm: 1.0
  log_samples: 1
  checkpoint_every: 10
  keep_checkpoints: 2
  keep_best: auto
  patience: null
  resume: true
eval:
  every: 10
  max_rows: 256
  temperature: 1.0
  samples_per_prompt: 1
  seed: null
scorer:
  workers: 1
  gpus: 0.0
learner:
  workers: 1
  gpus: 0.0
  zero_stage: 2
  offload: none
  micro_batch_tokens: 2048
  activations: keep
  compression: L2
cluster:
  address: null
  inline: true
  max_restarts: 5
  wait_seconds: 3600.0
  stall_seconds: 60.0
sandbox:
  enabled: true
  seconds: 10.0
  memory_gb: 1.0
  processes: 16
  output_bytes: 1000000
tracking:
  to: []
  project: ray-rlhf
  name: null
callbacks: []
