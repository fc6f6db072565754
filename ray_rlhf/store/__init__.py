"""A run on disk: its folder, checkpoints, locks and the record of its inputs."""
