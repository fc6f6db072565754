output_dir: run
model: {name: ./base, num_layers_unfrozen: 1, dtype: float32}
lora: {rank: 2}
data: {train: prompts.jsonl}
algorithm: {name: ppo, epochs: 1, minibatch_size: 4, kl_target: 0.1, scale_scores: true}
rollout: {max_new_tokens: 4, max_staleness: 1}
rewards: [{type: function, path: "reward.py:vowels"}]
train: {batch_size: 8, learning_rate: 0.003, log_samples: 1}
cluster: {inline: true}
