"""1 for a final answer that equals the row's gold answer, else 0."""

import re
from collections.abc import Collection
from fractions import Fraction

from ray_rlhf.config.rewards import MathReward
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import InputError
from ray_rlhf.rewards.base import Batch

# A minus after a digit is a subtraction, and a comma counts only between groups of three.
_NUMBER = (
    r"(?:(?<![\w)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+)?"
)
_MARKED = re.compile(rf"####[\s*\\]*({_NUMBER})(?=(.*))")
_STATED = re.compile(rf"answer(?: is|:)[\s:*\\]*({_NUMBER})", re.IGNORECASE)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")


class Maths:
    def __init__(self, settings: MathReward, config: Config) -> None:
        self.settings = settings

    @staticmethod
    def check(settings: MathReward, config: Config, columns: Collection[str]) -> None:
        if settings.column not in columns:
            raise InputError(
                f"the reward '{settings.id}' reads the gold answer from the column "
                f"'{settings.column}', which the data lacks; set its `column`"
            )

    def __call__(self, batch: Batch) -> list[float | None]:
        scores: list[float | None] = []
        for sample, gold in zip(batch.samples, batch.columns[self.settings.column], strict=True):
            if gold is None or gold == "":
                scores.append(None)
                continue
            answer = final_answer(sample.response.text, self.settings.strict)
            right = answer is not None and _value(answer) == _gold_value(str(gold))
            scores.append(float(right))
            batch.measures["wrong"].append(float(answer is not None and not right))
            batch.measures["no_answer"].append(float(answer is None))
        return scores


def final_answer(text: str, strict: bool) -> str | None:
    """The answer that a text marks as final or, unless `strict`, its last number."""
    text = text.replace("\u2212", "-")
    # The first mark counts, as models run on into questions of their own. "#### 1. Add the
    # eggs" is a Markdown heading.
    marks = [(number, rest) for number, rest in _MARKED.findall(text)]
    if answers := [number for number, rest in marks if not re.match(r"[.):]\s+\w", rest)]:
        return answers[0]
    if boxed := _BOXED.findall(text):
        return boxed[-1]
    if stated := _STATED.findall(text):
        return stated[-1]
    if len(marks) == 1:
        return marks[0][0]
    numbers = re.findall(_NUMBER, text)
    return numbers[-1] if numbers and not strict else None


def _gold_value(gold: str) -> Fraction | str:
    if "####" in gold:
        return _value(gold.rpartition("####")[2])
    return _value(final_answer(gold, strict=True) or gold)


def _value(answer: str) -> Fraction | str:
    """A number where it is one, else the text without its spacing and dollar signs."""
    bare = re.sub(r"\\?[$%]|\\[!,]|\s|\.$", "", answer.strip()).replace("{,}", ",")
    bare = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", bare)
    bare = re.sub(r"(?<=\d)\\text\{[^{}]*\}$", "", bare)
    if not re.fullmatch(_NUMBER, bare):
        return bare
    try:
        return Fraction(bare.replace(",", ""))
    except (ValueError, ZeroDivisionError):
        return bare
