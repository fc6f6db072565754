"""Running model-written Python under bubblewrap, with limits."""
