"""The gold answers of the `math` reward: reading a cell, and checking all rows before training."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from decimal import Decimal
from typing import Any

from ray_rlhf.config.rewards import CodeReward, MathReward
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import Dropped, InputError
from ray_rlhf.data.items import Item
from ray_rlhf.rewards.code_tests import read_tests
from ray_rlhf.text.literals import read_literal

NUMBER = r"-?\$?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:/\d+)?"
_SCIENTIFIC = re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d{1,3}")
STATES_ANSWER = re.compile(r"\\boxed|answer(?: is|\W*:)", re.IGNORECASE)
POWERS = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALE = re.compile(rf"(?<=\d)[\s\\,]*\\text\w*\{{\s*({'|'.join(POWERS)})[^{{}}]*\}}")
_PROSE = re.compile(r"(?<![\\\w{])[^\W\d]{2,}[,.:]? [^\W\d]{2,}\b")


def respelled(text: str) -> str:
    """Math-Verify would miss a Unicode minus sign, and drop `\\text{ million}` as a unit."""
    text = _SCALE.sub(lambda found: rf" \times 10^{{{POWERS[found[1]]}}}", text)
    return text.replace("\N{MINUS SIGN}", "-")


def gold_answers(cell: Any) -> list[str]:
    """The accepted answers, as text for Math-Verify. A missing one gives an empty list."""
    if isinstance(cell, str) and re.match(r"\s*\[\s*['\"]", cell):  # a list in a CSV file
        cell = read_literal(cell, "holds a list that")
    if isinstance(cell, list | tuple):
        return [answer for item in cell for answer in gold_answers(item)]
    if isinstance(cell, dict | bytes):
        raise InputError(f"should be a number, text or a list of them, not {cell!r:.80}")
    text = "" if cell is None else respelled(str(cell).rpartition("####")[2]).strip()
    if text.lower() in ("", "nan"):
        return []
    if _SCIENTIFIC.fullmatch(text):
        text = f"{Decimal(text):f}"
    if re.fullmatch(NUMBER, text):
        return [text.replace("$", "")]
    if STATES_ANSWER.search(text):
        return [text]
    if re.search(r"\d", text) and _PROSE.search(re.sub(r"\\text\w*\{[^{}]*\}", "", text)):
        raise Dropped(
            "looks like a whole solution (give only the final answer, or mark it with \\boxed{} "
            "or ####)"
        )
    return [text if re.fullmatch(r"\$.*\$|\\[\[(].*\\[\])]", text, re.DOTALL) else f"${text}$"]


def with_gold_checked(config: Config, items: Iterable[Item]) -> Iterator[Item]:
    """Yield the items. One that cannot be scored is `dropped`, and a malformed cell raises."""
    rewards = [reward for reward in config.rewards if isinstance(reward, MathReward | CodeReward)]
    for item in items:
        for reward in rewards:
            cell, maths = item.columns.get(reward.column), reward.type == "math"
            what = f"{'the gold' if maths else 'the column'} '{reward.column}'"
            try:
                if isinstance(reward, CodeReward):
                    read_tests(cell, item.columns.get("entry_point"), reward.isolated)
                else:
                    gold_answers(cell)
            except Dropped as reason:
                # Without the cell, so that no reward meets it.
                item = replace(item, columns=item.columns | {reward.column: None})
                if not item.dropped:
                    item = replace(item, dropped=f"{what} {reason}", advice=reason.advice)
            except InputError as error:
                raise InputError(f"{item.origin}: {what} {error}") from None
        yield item
