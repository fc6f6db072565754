"""Decisions and checks that are made before a run starts, over its whole config."""
