"""Our own attention, which lets any model run on packed batches and our KV cache."""
