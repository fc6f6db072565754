"""The learner and the loop that drives it."""
