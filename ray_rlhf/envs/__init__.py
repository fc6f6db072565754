"""Multi-turn episodes: tools, environments, the processes that run them, and the sandbox."""
