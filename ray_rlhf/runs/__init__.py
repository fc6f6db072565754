"""A run on disk and its life: its folder, checkpoints and identity; resuming and supervising."""
