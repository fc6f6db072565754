"""Converting another trainer's config with the command, into ours.yaml."""

from pathlib import Path

import yaml

from ray_rlhf.config.fields import flatten
from tests import kit


def _run(text, options, status=0):
    Path("theirs.yml").write_text(text)
    done = kit.command("convert", "theirs.yml", *options, status=status)
    Path("ours.yaml").write_text(done.stdout)
    return done


def convert(text, *options):
    """Our settings by their dotted names, and the names of theirs that are listed as left."""
    printed = _run(text, options).stdout
    assert "To fix" not in printed
    left = [line[4:].partition(":")[0] for line in printed.splitlines() if line.startswith("#   ")]
    return flatten(yaml.safe_load(printed)), set(left)


def to_fix(text, *options):
    """The comments at the top that mark what has to be fixed."""
    done = _run(text, options)
    head = done.stdout.partition("\nmodel:")[0].splitlines()
    marked = [line for line in head if line.startswith("# To fix")]
    assert f"{len(marked)} to fix" in done.stderr
    return marked


def refusal(text, *options):
    done = _run(text, options, status=2)
    assert not done.stdout
    return " ".join(done.stderr.split())
