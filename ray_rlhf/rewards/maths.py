"""1 for a final answer that equals the row's gold answer, else 0.

Math-Verify finds and compares the answers. This adds what it lacks: GSM8K's `####`, `<answer>`
tags, and leaving the reasoning out. It also respells three forms that Math-Verify would misread.
"""

import re
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

import math_verify

from ray_rlhf.config.rewards import MathReward
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import InputError
from ray_rlhf.rewards.base import Batch
from ray_rlhf.rewards.deadline import RewardTimeout, on_main_thread, within
from ray_rlhf.rewards.gold import NUMBER, POWERS, STATES_ANSWER, gold_answers, respelled
from ray_rlhf.text.replies import split_reasoning

_MARKED = re.compile(r"(?<!#)####(?!#)[ \t*]*\n?(.*)")
# As in "#### Final answer", "#### ✅ A first count" and "#### (a) \(x\)-intercepts".
_HEADING = re.compile(r"[^\w\\$]*+(?:(?:\d+|[a-zA-Z])[.):][ *].*|[^\W\d] )?[^\W\d]{2}")
# What follows the number is a unit or a remark, unless it goes on as in "2 x + 1".
_NUMBER_AND_WORDS = re.compile(rf"\\?({NUMBER})[.%*]*(?:\s+(?!\w\s*[-+*=])([^\W\d]+).*)?")
_NUMBER_AND_UNIT = re.compile(rf"{NUMBER}[^\d=]*")
_WORD = re.compile(r"(?<![\\\w{])[^\W\d]{2}")
# Math-Verify reads LaTeX only between delimiters, and would take the 2 of "Answer: 2\sqrt{3}".
_BARE_LATEX = re.compile(
    r"(?im)(answer(?: is:?|:) *)(-?[\d.]+ ?\\(?!boxed)[a-z]+[^\s$]*?)(?=\.?\s*$)"
)
_REST_OF_SENTENCE = re.compile(r"[\s:*]*(?:\$\$[^$]*|\\\[[^\]]*)?.*?(?=\.\s|\n|$)")
_SECONDS = 5  # for one answer, as in Math-Verify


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
        for sample, cell in zip(batch.samples, batch.columns[self.settings.column], strict=True):
            if not (golds := gold_answers(cell)):
                scores.append(None)
                continue
            strict = self.settings.strict or not sample.response.ended
            text = final_answer(split_reasoning(sample.response)[1], strict)
            answer = _parse(text) if text else []
            right = any(
                _call(math_verify.verify, "timeout_seconds", _parse(g), answer) for g in golds
            )
            scores.append(float(right))
            batch.measures["wrong"].append(float(bool(answer) and not right))
            batch.measures["no_answer"].append(float(not answer))
        return scores


def final_answer(text: str, strict: bool) -> str:
    """The part of a response in which Math-Verify should look for the answer."""
    text = _BARE_LATEX.sub(r"\1$\2$", respelled(text))
    # The first mark counts, because models run on into questions of their own.
    for line in _MARKED.findall(text):
        marked = line.partition("</answer>")[0].strip()
        if marked and ("\\boxed" in marked or not _HEADING.match(marked)):
            return _stated(marked)
    if tagged := _tagged(text):
        if _NUMBER_AND_UNIT.fullmatch(tagged):
            return _stated(tagged)
        if not _WORD.search(tagged):
            return _as_latex(tagged)
        text = tagged
    if not strict or "\\boxed" in text:
        return text
    # Only the sentence that states the answer, or Math-Verify would take any later number.
    if not (markers := list(STATES_ANSWER.finditer(text))):
        return ""
    rest = _REST_OF_SENTENCE.match(text, markers[-1].end())
    return markers[-1][0] + (rest[0] if rest else "")


def _tagged(text: str) -> str:
    """What the last `<answer>` tags hold, unless the text goes on to state another answer."""
    before, _, after = text.rpartition("</answer>")
    _, opened, tagged = before.rpartition("<answer>")
    return tagged.strip(" \t\n*") if opened and not STATES_ANSWER.search(after) else ""


def _stated(answer: str) -> str:
    """A line that is only the answer, as Math-Verify can read it."""
    if number := _NUMBER_AND_WORDS.fullmatch(answer):
        digits, power = number[1].replace("$", ""), POWERS.get((number[2] or "").lower())
        return rf"${digits} \times 10^{{{power}}}$" if power else digits
    return _as_latex(answer)


def _as_latex(answer: str) -> str:
    return answer if "$" in answer or "\\boxed" in answer else f"${answer}$"


def _parse(text: str) -> list[Any]:
    """Only answers are remembered: on a busy machine, finding none may be a passing timeout."""
    try:
        return _parse_cached(text)
    except LookupError:
        return []


@lru_cache(maxsize=2**14)
def _parse_cached(text: str) -> list[Any]:
    if not (answer := _call(math_verify.parse, "parsing_timeout", text)):
        raise LookupError
    return list(answer)


def _call(function: Callable[..., Any], timeout_argument: str, *arguments: Any) -> Any:
    """Math-Verify's own time limit is an alarm signal, which works only in the main thread."""
    if on_main_thread():
        return function(*arguments, **{timeout_argument: _SECONDS})
    try:
        return within(_SECONDS, lambda: function(*arguments, **{timeout_argument: None}))
    except RewardTimeout:
        return None
