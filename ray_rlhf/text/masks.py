"""Finding each supervised turn in a rendered conversation, and checking the result.

Only the conversation and its prefixes are rendered. A turn starts where the generation prompt of
the turns before it ends, and it ends with its own end token. docs/data.md has the rules.
"""

import re
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ray_rlhf.core.errors import Dropped, InputError
from ray_rlhf.core.records import Messages, Span
from ray_rlhf.text.chat import common_prefix
from ray_rlhf.text.conversation import called_tools, reasoning_and_answer
from ray_rlhf.text.template import ChatTemplate, with_reasoning_apart

_OPEN_TAG = re.compile(r"<[^<>\s]*\Z")
_ONE_TAG = re.compile(r"\s*<[^<>\s]+>\s*")
_THINK_TAGS = re.compile(r"(<think>\s*)?(</think>\s*)?\Z")
# Once a conversation has been rendered more often than an excerpt can need, excerpts are used.
_MOST_RENDERINGS, _EXCERPT_TURNS, _EXCERPT_HEAD_CHARS = 20, 4, 200
_STAND_INS = [{"role": role, "content": "."} for role in ("assistant", "user", "assistant")]
_CLOSED = "</think>\n\n"
HIDDEN_CALL = "the chat template does not show tool calls"
HIDDEN_REASONING = "the chat template leaves out the last turn's reasoning"


@dataclass
class Masked:
    text: str
    spans: list[Span]  # characters, with the last turn's last
    prompt: str  # what the sampler would be given before the last turn
    ended: bool  # false if the template gives its last turn no end token
    omissions: set[str] = field(default_factory=set)  # what the template leaves out of the turns


def mask_conversation(
    template: ChatTemplate, turns: Messages, supervised: list[int], arguments: dict[str, Any]
) -> Masked:
    """`supervised` has the indices of the turns in the loss, and ends with the last turn's.

    Raises `Dropped` if a turn's span fails the check.
    """
    locator = _Locator(template, turns, arguments)
    by_turn = locator.locate(supervised)
    if any(locator.doubles_think_tag(index, spans) for index, spans in by_turn.items()):
        apart = _Locator(template, list(map(with_reasoning_apart, turns)), arguments)
        if reasoning_and_answer(turns[-1])[0] in apart.text:
            locator, by_turn = apart, apart.locate(supervised)
    every = [span for spans in by_turn.values() for span in spans]
    masked = Masked(
        locator.text, every, locator.prompt, bool(locator.tags or template.markup.ending)
    )
    starts = [*(start for start, _ in every), len(locator.text)]
    ends, seen = [0, *(end for _, end in every)], 0
    for index, spans in by_turn.items():
        near = locator.text[ends[seen] : starts[seen + len(spans)]]
        masked.omissions |= _check(template, locator.text, near, locator.turns, index, spans)
        seen += len(spans)
    return masked


def mask_answer(template: ChatTemplate, prompt: str, answer: str) -> Masked:
    """For a prompt that is templated already. The answer follows it as it was written."""
    markup = template.markup
    if prompt.rstrip().endswith("<think>") and "</think>" not in answer:
        answer = _CLOSED + answer
    span = len(prompt), len(prompt + answer + markup.ending)
    return Masked(prompt + answer + markup.closing, [span], prompt, bool(markup.ending))


def with_one_prompt(pair: list[Masked]) -> list[Masked]:
    """A template may write `<think>` before only the side that reasons. Both get the same start.

    That is the sampler's prompt if it opens the tag, and otherwise all that comes before the tag.
    """
    heads = [side.text[: side.spans[0][0]] for side in pair]
    prompt, shared = pair[0].prompt, min(map(_without_think_tags, heads), key=len)
    if heads[0] == heads[1] or not all(head.startswith(shared) for head in heads):
        return pair
    opens = prompt.rstrip().endswith("<think>") and _without_think_tags(prompt) == shared
    return [_started_by(side, prompt if opens else shared, len(shared)) for side in pair]


def _without_think_tags(head: str) -> str:
    return head[: next(_THINK_TAGS.finditer(head, max(len(head) - 64, 0))).start()]


def _started_by(side: Masked, prompt: str, tags_at: int) -> Masked:
    """The side with this prompt, and all the rest of its first turn in the loss."""
    (_, end), *later = side.spans
    turn = side.text[tags_at:end]
    if len(prompt) > tags_at:  # the prompt has opened the tag
        turn = turn.removeprefix("<think>").removeprefix(prompt.rpartition("<think>")[2])
        turn = turn if "</think>" in turn else _CLOSED + turn
    shift = len(prompt + turn) - end
    spans = [(len(prompt), end + shift), *((a + shift, b + shift) for a, b in later)]
    return replace(side, text=prompt + turn + side.text[end:], spans=spans, prompt=prompt)


class _Locator:
    def __init__(self, template: ChatTemplate, turns: Messages, arguments: dict[str, Any]) -> None:
        self.template, self.turns, self.arguments = template, turns, arguments
        self.markup, self.last = template.markup, len(turns) - 1
        self.renderings = 0
        self.prompt = self._render(self.last, generation_prompt=True)
        self.text, self.tags = template.render_with_tags(
            turns, template.has_generation_tags, **arguments
        )
        # The markup before and after a user's text, by the kind of turn that follows.
        self.around_user: dict[tuple[bool, bool], list[str]] = {}

    def locate(self, supervised: list[int]) -> dict[int, list[Span]]:
        if self.tags:
            return self._from_tags(supervised)
        last_start, found = self._start_last_turn(), dict[int, list[Span]]()
        cursor = 0
        for at, index in enumerate(supervised[:-1]):
            if index not in found and self.renderings > _MOST_RENDERINGS and at:
                found |= self._from_excerpt(supervised[at - 1 : at + _EXCERPT_TURNS + 1], cursor)
            if index not in found:
                start = self._start(index, cursor, last_start, follows=index - 2 in found)
                found[index] = [(start, self._end(index, start, last_start))]
            cursor = found[index][0][1]
        return found | {self.last: [(last_start, self._end(self.last, last_start, len(self.text)))]}

    def doubles_think_tag(self, index: int, spans: list[Span]) -> bool:
        """Some templates write their own `<think>` block, and then the content with its own."""
        written = self.turns[index]["content"].count("</think>")
        if not (written and spans):
            return False
        start = spans[0][0]
        before = self.text[max(start - 64, 0) : start].rstrip().endswith("</think>")
        return before + self.text.count("</think>", spans[0][0], spans[-1][1]) > written

    def _render(self, count: int, generation_prompt: bool = False) -> str:
        self.renderings += 1
        arguments = self.arguments | {"add_generation_prompt": generation_prompt}
        return self.template.render(self.turns[:count], **arguments)

    def _from_excerpt(self, indices: list[int], cursor: int) -> dict[int, list[Span]]:
        """The spans of all but the first and last of these turns. The first ends at the cursor.

        Rendering each turn's whole prefix takes quadratic time. So the turns are found in a short
        conversation, which counts only if its text for them is exactly the long one's.
        """
        first, *wanted, following = indices
        if first < len(self._opening):
            return {}
        # Many templates show a turn's reasoning only if no user speaks after it.
        ending = _STAND_INS if following < self._last_user else [self.turns[following]]
        turns = [*self._opening, *self.turns[first:following], *ending]
        moved = [index - first + len(self._opening) for index in (first, *wanted)]
        try:
            excerpt = _Locator(self.template, turns, self.arguments)
            located = excerpt.locate([*moved, len(turns) - 1])
        except InputError:
            return {}
        (_, origin), *spans = (located[index][0] for index in moved)
        found, shift = {}, cursor - origin
        for index, (start, end) in zip(wanted, spans, strict=True):
            if not (
                origin <= start <= end and self.text.startswith(excerpt.text[origin:end], cursor)
            ):
                break
            found[index] = [(start + shift, end + shift)]
        return found

    @cached_property
    def _opening(self) -> Messages:
        """The turns before the first answer to a user, with only the start of their text."""
        roles = [turn["role"] for turn in self.turns]
        asked = roles.index("user") if "user" in roles else 0
        opening = self.turns[: [*roles, "assistant"].index("assistant", asked)]
        return [turn | {"content": turn["content"][:_EXCERPT_HEAD_CHARS]} for turn in opening]

    @cached_property
    def _last_user(self) -> int:
        return max((at for at, turn in enumerate(self.turns) if turn["role"] == "user"), default=0)

    def _from_tags(self, supervised: list[int]) -> dict[int, list[Span]]:
        blocks = self._blocks_by_turn()
        found = {index: blocks[index] for index in supervised}
        for index, spans in found.items():
            if spans:
                spans[0] = self._through_reasoning(index, spans[0][0]), spans[0][1]
                start, end = spans[-1]
                if not self.markup.ends_turn(self.text[start:end]):
                    spans[-1] = start, self.markup.through_special(self.text, end)
        return found

    def _blocks_by_turn(self) -> dict[int, list[Span]]:
        answers = [index for index, turn in enumerate(self.turns) if turn["role"] == "assistant"]
        blocks: list[Span] = []
        for start, end in self.tags:  # join those that touch
            blocks.append((blocks.pop()[0] if blocks and blocks[-1][1] == start else start, end))
        if len(blocks) != len(answers):  # some templates also write empty blocks, for reasoning
            blocks = [(start, end) for start, end in blocks if start < end]
        if len(blocks) == len(answers):
            return {index: [block] for index, block in zip(answers, blocks, strict=True)}
        found, end = {}, 0
        for index in answers[:-1]:
            own = self.markup.without_ending(self._render(index + 1))
            end = _end_of(own, self.text, end, len(self.text))
            found[index] = [block for block in blocks if block[0] <= end]
            blocks = blocks[len(found[index]) :]
        return found | {self.last: blocks}

    def _through_reasoning(self, index: int, start: int) -> int:
        """With thinking switched off, a template may put a turn's reasoning before its tag."""
        reasoning = reasoning_and_answer(self.turns[index])[0]
        at = (
            self.text.rfind(reasoning, max(start - len(reasoning) - 64, 0), start)
            if reasoning
            else -1
        )
        return at if at > 0 and _ONE_TAG.fullmatch(self.text, at + len(reasoning), start) else start

    def _start_last_turn(self) -> int:
        """Also makes the text before the last turn what the sampler would be given.

        That differs if the template moves the system prompt, or drops reasoning, once there is an
        answer.
        """
        if self.text.startswith(self.prompt):
            start = len(self.prompt)
        else:
            history = common_prefix(self._render(self.last), self.prompt)
            self.text = history + self.text[_end_of(history, self.text, 0, len(self.text)) :]
            start = self._after(self.prompt[len(history) :], len(history))
        reasoning, _ = reasoning_and_answer(self.turns[-1])
        left_open = self.prompt.rstrip().endswith("<think>")
        unclosed = left_open and "</think>" not in self.text[start:]
        if unclosed and (reasoning or start == len(self.prompt)):  # or it would answer in the tag
            closed = f"{reasoning}\n</think>\n\n".removeprefix("\n")
            self.text = self.prompt + closed + self.text[start:].lstrip()
            return len(self.prompt)
        return start

    def _start(self, index: int, cursor: int, limit: int, follows: bool) -> int:
        """`follows`: the cursor is at the end of the turn before the previous one."""
        turn, before = self.turns[index], self.turns[index - 1]
        kind = bool(reasoning_and_answer(turn)[0]), "tool_calls" in turn
        after_user = follows and before["role"] == "user"
        # Long conversations would be slow with a rendering for each turn, so reuse the markup.
        if after_user and kind in self.around_user:
            expected = before["content"].join(self.around_user[kind])
            if self.text.startswith(expected, cursor):
                return cursor + len(expected)
        try:
            prompt = self._render(index, generation_prompt=True)
        except InputError:
            if any(earlier["role"] == "user" for earlier in self.turns[:index]):
                raise
            return self._start_of_greeting(turn)
        start = len(prompt)
        if not self.text.startswith(prompt):
            history = common_prefix(self._render(index), prompt)
            # The last turn's prompt ends at the limit, and may end in the same words as this one.
            end = _end_of(history, self.text, cursor, limit - 1)
            start = self._after(prompt[len(history) :], end)
        bridge = self.text[cursor:start]
        if after_user and before["content"] and bridge.count(before["content"]) == 1:
            self.around_user[kind] = bridge.split(before["content"])
        return start

    def _start_of_greeting(self, turn: dict[str, Any]) -> int:
        """For an assistant who speaks first, since templates need a user's turn to prompt."""
        header = self.text.find(self.markup.header)
        return self.text.find(
            turn["content"].strip(), header + len(self.markup.header) * (header >= 0)
        )

    def _after(self, generation_prompt: str, at: int) -> int:
        """The end of as much of the generation prompt as the text has here, in whole tags."""
        shared = common_prefix(generation_prompt, self.text[at : at + len(generation_prompt)])
        if shared == generation_prompt:
            return at + len(shared)
        return len(_OPEN_TAG.sub("", self.text[: at + len(shared)]))

    def _end(self, index: int, start: int, limit: int) -> int:
        markup, turn, text = self.markup, self.turns[index], self.text
        plain = index < self.last and "tool_calls" not in turn and markup.ending_before_user
        if plain and self.turns[index + 1]["role"] == "user":
            answer = reasoning_and_answer(turn)[1]
            end = text.find(markup.ending_before_user, start)
            if end >= 0 and text[start:end].rstrip().endswith(answer):
                return end + len(markup.ending_before_user)
        own = text if index == self.last else self._render(index + 1)
        end = _end_of(markup.without_ending(own), text, start, limit)
        endings = (markup.ending_before_user, markup.ending)
        if ending := next(
            (option for option in endings if option and text.startswith(option, end)), None
        ):
            return end + len(ending)
        return markup.through_special(text, end)


def _end_of(prefix: str, text: str, cursor: int, limit: int) -> int:
    """Where a prefix's rendering ends in the whole text, between `cursor` and `limit`.

    If the template has rewritten its earlier part, this is the end of its longest suffix there.
    An earlier turn may have the same words, so the search starts where the two texts first differ.
    """
    if text.startswith(prefix):
        return len(prefix)
    cursor = max(cursor, len(common_prefix(prefix, text)))

    def find(length: int) -> int:
        return text.find(prefix[len(prefix) - length :], max(cursor - length, 0), limit)

    length = bisect_left(range(len(prefix) + 1), True, key=lambda length: find(length) < 0) - 1
    return find(length) + length


def _check(
    template: ChatTemplate, text: str, near: str, turns: Messages, index: int, spans: list[Span]
) -> set[str]:
    """Raise unless the spans hold what the template shows of this turn, and nothing of another.

    `near` is the text between the spans of the turns on either side. Returns what the template
    itself leaves out.
    """
    if not spans or not all(0 < start <= end for start, end in spans):
        raise Dropped("a supervised turn cannot be found in the chat template's text")
    turn, omissions = turns[index], set()
    shown = "".join(text[start:end] for start, end in spans)
    if any(name not in shown for name in called_tools(turn)):
        raise Dropped(HIDDEN_CALL)
    reasoning, answer = reasoning_and_answer(turn)
    for name, own in ("reasoning", reasoning), ("text", answer):
        if own in shown or "".join(own.split()) in "".join(shown.split()):
            continue
        others = (repr(one) for number, one in enumerate(turns) if number != index)
        if len(own) > 8 and own in near and not any(repr(own)[1:-1] in one for one in others):
            raise Dropped(f"the loss mask misses a supervised turn's {name}")
        if name == "text" and not template.markup.without_specials(shown).strip():
            raise Dropped("the chat template does not show a supervised turn")
        if name == "reasoning" and index == len(turns) - 1:
            omissions.add(HIDDEN_REASONING)
        else:
            omissions.add(f"the chat template leaves out some of a turn's {name}")
    for other in turns[max(index - 1, 0) : index] + turns[index + 1 : index + 2]:
        said = other["content"].strip()
        if said not in shown:
            continue
        outside = text.find(said, 0, spans[0][0]) >= 0 or text.find(said, spans[-1][1]) >= 0
        quoted = other["role"] == "assistant" or repr(said)[1:-1] in repr(turn)
        if not (outside or quoted):
            raise Dropped("the loss mask takes in a turn that is not the assistant's")
    return omissions
