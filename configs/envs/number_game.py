"""A text game in Gym's form: find a secret number from hints."""

import random
import re


class NumberGame:
    def __init__(self, highest: int = 7) -> None:
        self.highest = highest

    def reset(self) -> str:
        self.secret = random.randint(1, self.highest)
        return f"Guess my number from 1 to {self.highest}. Reply with only a number."

    def step(self, text: str) -> tuple[str, float, bool]:
        """Each miss costs a little, and a turn that is not a guess costs more."""
        if not (found := re.fullmatch(r"\D{0,30}(\d{1,3})\D{0,3}", text)):
            return "Reply with only a number.", -0.3, False
        if (guess := int(found[1])) == self.secret:
            return "Right!", 1.0, True
        return f"It is {'above' if self.secret > guess else 'below'} {guess}.", -0.1, False
