"""The command line: each command's arguments, and what it prints."""

from ray_rlhf.cli.app import run_as_program

__all__ = ["run_as_program"]
