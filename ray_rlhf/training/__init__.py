"""The learner, its optimiser, and the ranks that run it."""
