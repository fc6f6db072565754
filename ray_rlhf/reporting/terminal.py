"""Printing to the terminal, so that no text from a user or a model can act as a control code."""

import re

from rich.console import Console

from ray_rlhf.core.redaction import scrub
from ray_rlhf.core.waiting import note_output


class Terminal:
    def __init__(self) -> None:
        self.console = Console(markup=False, emoji=False, highlight=False)

    def say(self, *lines: str) -> None:
        for line in lines:
            self.console.print(printable(line), soft_wrap=True)
            note_output()


def printable(text: str) -> str:
    """Escape the control characters, apart from line breaks and tabs, and hide secrets."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
    return re.sub(controls, lambda found: ascii(found[0])[1:-1], scrub(text))
