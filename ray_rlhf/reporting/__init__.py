"""Showing a run to people: the terminal, warnings, trackers and the HTML report."""
