"""Tools and environments as users write them."""

import asyncio
import os
import random
import subprocess
import time
from enum import Enum
from pathlib import Path


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Other.
    """
    return a + b


async def echo(text: str, times: int = 1) -> str:
    """Repeat.

    Args:
        text: What.
        times: How often.
    """
    await asyncio.sleep(0)
    return text * times


def misbehave(how: str) -> str:
    """Go wrong.

    Args:
        how: Which way.
    """
    Path("misbehaved.pid").write_text(str(os.getpid()))
    if how == "hang":
        time.sleep(600)
    if how == "die":
        os._exit(3)
    raise ValueError("no good")


def undocumented(a):
    return a


class Mood(Enum):
    SHORT, THERE = range(2)


class Counter:
    """In TRL's form."""

    def __init__(self):
        self.server = subprocess.Popen(["sleep", "600"])  # it cannot be copied, and is never closed
        Path("server.pid").write_text(str(self.server.pid))

    def reset(self, goal=3, **row):
        self.count, self.goal, self.seen, self._secret = 0, goal, {(1, 2)}, random.random()
        self.mood = Mood.SHORT
        return f" Reach {goal}."

    def add(self, a: int, b: int) -> int:
        """Add.

        Args:
            a: One.
            b: Other.
        """
        self.count += a + b
        self.mood = Mood(self.count == self.goal)
        return self.count

    @property
    def reached(self):
        return self.mood is Mood.THERE

    def get_reward(self):
        return float(self.reached)


def reached(environments, completions):
    assert all(one.seen == {(1, 2)} for one in environments)
    assert all(turns[0]["role"] == "assistant" for turns in completions)
    return [10.0 * one.reached for one in environments]


class Vowels:
    """In the text form. Its replies have several lengths, and come after several delays."""

    def __init__(self, turns=3, form="three", pause=0.0):
        self.turns, self.form, self.pause = turns, form, pause

    def reset(self, prompt):
        self.turn = 0
        return f" number {random.randrange(1000)}"

    def step(self, text):
        self.turn += 1
        time.sleep(self.pause * os.urandom(1)[0] / 255)
        reply = f"turn {self.turn}: " + "the sea " * (len(text) % 9)
        reward, done = sum(map(text.count, "aeiou")), self.turn == self.turns
        return (reply, reward, done, False, {}) if self.form == "five" else (reply, reward, done)


class Rewording(Vowels):
    def __init__(self, text):
        super().__init__(turns=2)
        self.text = text

    def reset(self, prompt):
        self.turn = 0
        return [{"role": "user", "content": self.text.format(prompt)}]


class Sky:
    """In SkyRL's form."""

    def __init__(self, env_config=None, extras=None):
        self.goal = extras["goal"]

    def init(self, prompt):
        return [{"role": "system", "content": f"goal {self.goal}"}, *prompt], {}

    def step(self, action):
        seen = [{"role": "user", "content": "again"}]
        return {"observations": seen, "reward": 0.5, "done": action == "stop", "metadata": {}}

    def close(self):
        Path("closed").touch()


class Fragile(Vowels):
    """It goes wrong as the file `fault` says, for the prompts that have `word`."""

    def __init__(self, word=""):
        super().__init__(turns=2)
        self.word = word

    def reset(self, prompt):
        fault = Path("fault")
        self.fault = fault.read_text() if fault.exists() and self.word in prompt else ""
        if self.fault == "reset":
            raise KeyError("no such level")
        return super().reset(prompt)

    def step(self, text):
        if self.fault:
            misbehave(self.fault)
        return super().step(text)


class Gate(Vowels):
    """The episode of the prompt "what" waits until each of the other three has ended."""

    def reset(self, prompt):
        self.prompt, self.turn = prompt, 0

    def step(self, text):
        while self.prompt == "what" and len(list(Path().glob("*.ended"))) < 3:
            time.sleep(0.01)
        reply, reward, done = super().step(text)
        if done:
            Path(f"{self.prompt}.ended").touch()
        return reply, reward, done
