"""Sweeps: their settings, the search, running trials on warm workers, and their results."""
