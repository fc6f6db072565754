# The settings of this ray-rlhf run, resolved. `ray-rlhf train` accepts this file.
seed: 0
output_dir: FOLDER/pipeline/sft
model:
  name: FOLDER/base
  revision: null
  adapter: null
  num_layers_unfrozen: -1
  dtype: float32
  quantization: none
  double_quantization: false
  quantize_experts: true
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
  train: FOLDER/rows.jsonl
  eval: null
  eval_fraction: null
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
  name: sft
  continue_adapter: false
rollout:
  workers: 1
  gpus: 0.0
  engine: native
  vllm:
    command: vllm
    urls: []
    tensor_parallel: 1
    args: []
  max_new_tokens: 256
  temperature: 1.0
  top_p: null
  top_k: null
  stop: []
  samples_per_prompt: 1
  max_staleness: 0
  chunk_size: 64
  compile: auto
  cache_gb: 0.0
env: null
rewards: []
train:
  steps: 1
  epochs: null
  batch_size: 64
  learning_rate: 0.0003
  schedule: constant
  warmup_steps: 0
  weight_decay: 0.0
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_epsilon: 1.0e-08
  max_grad_norm: 1.0
  log_samples: 8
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
