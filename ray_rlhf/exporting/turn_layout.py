"""A chat template as the fixed texts between turns, for a program that cannot run Jinja."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.records import Messages
from ray_rlhf.data.items import with_system_prompt
from ray_rlhf.text.chat import MARK
from ray_rlhf.text.template import ChatTemplate

START, SYSTEM, USER, ASSISTANT, END = "start", "system", "user", "assistant", "end"
_MARKED = re.compile(rf"{MARK}(\d+){MARK}")
# Where two of these have the same pair of neighbours, the earlier one's text is used.
_PROBES = [
    [USER],
    [SYSTEM, USER],
    [USER, ASSISTANT, USER],
    [ASSISTANT, USER],
    [SYSTEM, ASSISTANT, USER],
]
_LONG = [USER, ASSISTANT, USER, ASSISTANT, USER]


@dataclass(frozen=True)
class TurnLayout:
    # By two neighbours' roles. The text from START includes any default system prompt, and the
    # text to END is the generation prompt.
    between: dict[tuple[str, str], str]
    is_exact: bool  # whether long conversations also come out as the template writes them


def turn_layout(template: ChatTemplate, system_prompt: str | None) -> TurnLayout | None:
    """Found by rendering marks. None if even a lone question is not written as it is."""

    def texts(roles: list[str]) -> list[tuple[tuple[str, str], str]]:
        """Empty if the template refuses these turns, or drops, repeats or reorders one."""
        turns: Messages = [
            {"role": role, "content": f"{MARK}{number}{MARK}"} for number, role in enumerate(roles)
        ]
        with suppress(InputError):
            turns = with_system_prompt(system_prompt, turns)
            pieces = _MARKED.split(template.render(turns, add_generation_prompt=True))
            if pieces[1::2] == [str(number) for number in range(len(roles))]:
                return list(zip(pairwise([START, *roles, END]), pieces[::2], strict=True))
        return []

    if not texts([USER]):
        return None
    between = dict(found for roles in reversed(_PROBES) for found in texts(roles))
    # What the template refuses goes into a user's turn, or follows an empty one.
    between.setdefault((START, SYSTEM), between[START, USER])
    between.setdefault((USER, ASSISTANT), between[USER, END])
    between.setdefault((ASSISTANT, USER), template.tokenizer.eos_token + between[START, USER])
    for pair in ((SYSTEM, USER), (USER, USER), (ASSISTANT, ASSISTANT)):
        between.setdefault(pair, "\n\n")
    for first in (START, SYSTEM):
        between.setdefault((first, ASSISTANT), between[first, USER] + between[USER, ASSISTANT])

    checked = [_LONG, [SYSTEM, *_LONG]] if texts([SYSTEM, USER]) else [_LONG]
    is_exact = all(
        found and all(between[pair] == text for pair, text in found)
        for found in map(texts, checked)
    )
    return TurnLayout(between, is_exact)
