"""A run on disk and its life: its folder, checkpoints and inputs; resuming and supervising."""
