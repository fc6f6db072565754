"""Saving activation memory, by recomputing or by compressing."""
