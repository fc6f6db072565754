"""The sampler: prompts in, token ids and log-probabilities out."""
