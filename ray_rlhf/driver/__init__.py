"""The driver: it opens a run, controls its workers step by step, and stores what they give."""
