# From preference pairs to an aligned model: SFT, a reward model, and PPO against that model.
# A public classifier, which training never sees, judges the result.
model:
  name: distilbert/distilgpt2
  num_layers_unfrozen: 2
lora:
  rank: 8
data:
  train: data/pairs.jsonl
  eval_fraction: 0.2
rollout:
  max_new_tokens: 24
train:
  batch_size: 32
  learning_rate: 1.0e-3

stages:
  sft:
    algorithm: {name: sft}
    train: {steps: 5}
  reward:
    algorithm: {name: reward_model}
    train: {steps: 30}
  ppo:
    model: {adapter: sft}
    data: {train: data/prompts_train.jsonl, eval: data/prompts_eval.jsonl}
    algorithm: {name: ppo, kl_coef: 0.1}
    rewards:
      - {type: model, id: learnt, name: reward}
      - type: model
        id: sentiment
        name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
        label: POSITIVE
        eval_only: true
    train: {steps: 20, batch_size: 64, learning_rate: 3.0e-4}
