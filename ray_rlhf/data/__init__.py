"""From files and hub sets to tokens."""
