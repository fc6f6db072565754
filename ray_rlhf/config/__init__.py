"""Typed settings, and their loading from files and overrides."""
