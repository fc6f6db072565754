"""What a run stores: its folder and its checkpoints, on a disk or behind an address."""
