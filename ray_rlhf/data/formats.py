"""The dataset formats. Each is detected from a row's columns, and read into an `Item`."""

import re
import string
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, takewhile

from ray_rlhf.config.data import DataSettings
from ray_rlhf.core.records import Messages
from ray_rlhf.data import aliases
from ray_rlhf.data.cells import Cells
from ray_rlhf.data.files import SourceRow
from ray_rlhf.data.image_layouts import with_images
from ray_rlhf.data.items import Item, as_messages, assistant_turn, with_system_prompt
from ray_rlhf.data.plain_text import implicit_prompt
from ray_rlhf.text.conversation import has_partial_weight, is_supervised
from ray_rlhf.text.prefixes import common_length

Columns = list[tuple[str, ...]]  # a row needs one name of each
_PROMPT = ("prompt", "question", "instruction")
_PAIRS_PROMPT = (*_PROMPT, "input", "messages", "conversations")
# Columns that are meant for the model to see. An online run names them if it cannot use them.
_FOR_THE_MODEL = ("tools", "functions", "history", "documents")
_MEDIA = ("videos", "audios")


@dataclass(frozen=True)
class DataFormat:
    name: str
    prompt: tuple[str, ...]  # the columns that may hold the prompt; the first one present is used
    others: tuple[tuple[str, ...], ...]  # the row needs one column from each tuple
    read: Callable[[Item, Cells, DataSettings], Item]  # adds what the other columns hold
    usable_for: tuple[str, ...] = ("prompts", "responses")
    self_contained: bool = False  # the other columns may hold the prompt, so always read them

    def columns(self, learns_from: str, templated: bool) -> Columns:
        prompt = [] if templated or self.self_contained else [self.prompt]
        return [*prompt, *self.others] if self.reads_other_columns(learns_from) else prompt

    def reads_other_columns(self, learns_from: str) -> bool:
        return self.self_contained or learns_from != "prompts"


def read_item(
    row: SourceRow, settings: DataSettings, learns_from: str, allow_prompt_only: bool = False
) -> Item:
    """With `allow_prompt_only`, a row may hold only a prompt, whatever the method learns from."""
    cells = Cells(row, settings.columns)
    aliases.add_aliases(cells)
    data_format = _recognise(cells, settings, learns_from)
    if data_format is None and allow_prompt_only:
        data_format = _recognise(cells, settings, learns_from := "prompts")
    if data_format is None:
        cells.refuse(_unrecognised(cells, settings, learns_from))
    item = _prompt(cells, settings, data_format.prompt)
    if data_format.reads_other_columns(learns_from):
        item = data_format.read(item, cells, settings)
    if cells.has("history"):
        item = _with_history(item, cells, supervised=learns_from in _ANY)
    _refuse_media(cells)
    item = with_images(item, cells, settings.columns)
    arguments = cells.template_arguments()
    if learns_from == "prompts":  # the other columns are for the rewards
        unused = [
            name for name in _FOR_THE_MODEL if cells.values.get(name) and name not in cells.read
        ]
        return replace(item, replies=[], template_arguments=arguments, unused=unused)
    item, unused = _with_replies(item, 2 if learns_from == "pairs" else 1), cells.unread
    if any(map(has_partial_weight, chain(as_messages(item.prompt), *item.replies))):
        item = replace(item, dropped="a turn has a weight other than 0 or 1")
    return replace(item, template_arguments=arguments, unused=unused)


def lacks_prompt(row: SourceRow, settings: DataSettings) -> bool:
    cells = Cells(row, settings.columns)
    aliases.add_aliases(cells)
    return _recognise(cells, settings, "prompts") is None


def column_names(settings: DataSettings) -> set[str]:
    """All the columns that could make a row readable, in lower case."""
    groups = (names for candidate in FORMATS for names in (candidate.prompt, *candidate.others))
    own = [*settings.columns.values(), *template_fields(settings.prompt_template or "")]
    return {name.lower() for name in chain(*groups, aliases.NAMES, own)}


def _refuse_media(cells: Cells) -> None:
    """Without its video, a row would teach the model to answer what it cannot see."""
    for name in _MEDIA:
        if cells.has(name) and name not in cells.read and not cells.is_empty(name):
            cells.refuse(
                f"the row has '{name}', but only text and images are read. If the model need not "
                f"see that column, rename it, as with data.columns={{file: {name}}}"
            )


def _with_history(item: Item, cells: Cells, supervised: bool) -> Item:
    """Alpaca's earlier exchanges, as [question, answer] pairs. LLaMA-Factory trains on them too."""
    history = cells.structure("history")
    pairs = isinstance(history, list) and all(
        isinstance(pair, list | tuple) and [*map(type, pair)] == [str, str] for pair in history
    )
    if history and (item.raw or not pairs):  # a column of that name which holds something else
        cells.read.discard("history")
    if not (history and pairs) or item.raw:
        return item
    earlier = [
        turn for asked, said in history for turn in as_messages(asked) + assistant_turn(said)
    ]
    turns = as_messages(item.prompt)
    first = sum(takewhile(bool, (turn["role"] == "system" for turn in turns)))
    prompt = turns[:first] + earlier + turns[first:]
    return replace(item, prompt=prompt, fields={}, supervises_prompt=supervised)


def _recognise(cells: Cells, settings: DataSettings, learns_from: str) -> DataFormat | None:
    for data_format, columns in _needs(
        settings.format, bool(settings.prompt_template), learns_from
    ):
        if all(any(map(cells.has, names)) for names in columns):
            prompted = settings.prompt_template or any(name in cells.values for name in _PROMPT)
            mistaken = data_format.name == "raw_text" and settings.format == "auto" and prompted
            return None if mistaken else data_format
    return None


@cache
def _needs(name: str, templated: bool, learns_from: str) -> list[tuple[DataFormat, Columns]]:
    return [
        (data_format, data_format.columns(learns_from, templated))
        for data_format in FORMATS
        if name in ("auto", data_format.name) and learns_from in data_format.usable_for
    ]


def _unrecognised(cells: Cells, settings: DataSettings, learns_from: str) -> str:
    needs = _needs(settings.format, bool(settings.prompt_template), learns_from)
    if not needs:
        return f"data.format is {settings.format}, but this method learns from {learns_from}"
    wanted = dict.fromkeys(" + ".join(names[0] for names in columns) for _, columns in needs)
    return (
        f"the columns found are {cells.names}, but those needed are {'; or '.join(wanted)}. "
        "data.columns gives yours these names, as in {prompt: article}"
    )


def _prompt(cells: Cells, settings: DataSettings, names: tuple[str, ...]) -> Item:
    """The item with the prompt of the template or of the first of these columns, if any."""
    item = Item(cells.row.origin, "", columns=cells.columns)
    column = next(filter(cells.has, names), None)
    if template := settings.prompt_template:
        why = "which data.prompt_template names"
        fields = {name: cells.text(name, why) for name in template_fields(template)}
        item = replace(item, prompt=template.format_map(fields), fields=fields)
    elif column:
        prompt = cells.content(column)
        if column == "instruction" and isinstance(prompt, str):
            given = [cells.text(name) for name in ("input", "context") if cells.has(name)]
            prompt = "\n\n".join(filter(str.strip, (prompt, *given)))
        if isinstance(prompt, list) and prompt[-1:] == assistant_turn(""):
            prompt = prompt[:-1]  # a transcript's closing "Assistant:"
        item = replace(item, prompt=prompt)

    column_of_system = next(filter(cells.has, ("system_prompt", "system")), None)
    system = cells.text(column_of_system) if column_of_system else ""
    orca = column == "question" and (column_of_system or cells.has("response"))
    if system.strip() or orca or column == "instruction":
        item = replace(
            item, prompt=with_system_prompt(system, as_messages(item.prompt)), system=system
        )
    return item


def template_fields(template: str) -> list[str]:
    return list(dict.fromkeys(name for _, name, _, _ in string.Formatter().parse(template) if name))


def _reply(cells: Cells, *names: str) -> Messages:
    name = next(filter(cells.has, names))
    reply = cells.content(name)
    if isinstance(reply, list) and all(turn["role"] != "assistant" for turn in reply):
        given = cells.get(name)  # a response may itself be JSON that looks like messages
        reply = given if isinstance(given, str) else reply
    return assistant_turn(reply) if isinstance(reply, str) else reply


def _response_in(*names: str) -> Callable[[Item, Cells, DataSettings], Item]:
    return lambda item, cells, settings: replace(item, replies=[_reply(cells, *names)])


def _conversation_in(column: str) -> Callable[[Item, Cells, DataSettings], Item]:
    def read(item: Item, cells: Cells, settings: DataSettings) -> Item:
        if settings.prompt_template:
            cells.refuse(f"data.prompt_template makes a prompt of text, but '{column}' has its own")
        messages = with_system_prompt(item.system, cells.messages(column))
        end = len(messages) - (bool(messages) and messages[-1]["role"] == "assistant")
        return replace(
            item, prompt=messages[:end], replies=[messages[end:]], supervises_prompt=True
        )

    return read


def _gsm8k(item: Item, cells: Cells, settings: DataSettings) -> Item:
    answer = cells.text("answer")
    if phrase := settings.answer_phrase:
        answer = re.sub(r"####\s*(?!.*####)", lambda _: phrase, answer, flags=re.DOTALL)
    return replace(item, replies=[assistant_turn(answer)], separator="\n")


def _verl(item: Item, cells: Cells, settings: DataSettings) -> Item:
    spec = cells.structure("reward_model")
    if not isinstance(spec, dict) or "ground_truth" not in spec:
        cells.refuse(f"'reward_model' should hold a 'ground_truth', not {spec!r:.80}")
    return replace(item, columns=item.columns | {"answer": spec["ground_truth"]})


def _scored(item: Item, cells: Cells, settings: DataSettings) -> Item:
    reply = _reply(cells, "response", "completion")
    return replace(item, replies=[reply], reward=cells.number("reward"))


def _raw_text(item: Item, cells: Cells, settings: DataSettings) -> Item:
    reply = assistant_turn(cells.document("text"))
    return Item(item.origin, settings.chunk_prefix, [reply], raw=True)


def _pair(item: Item, cells: Cells, settings: DataSettings) -> Item:
    pair = cells.content("chosen"), cells.content("rejected")
    prompted = settings.prompt_template or any(map(cells.has, _PAIRS_PROMPT))
    if isinstance(pair[0], str) and isinstance(pair[1], str):
        if prompted:
            return replace(item, replies=[assistant_turn(str(text)) for text in pair])
        shared = implicit_prompt(pair[0], pair[1])
        replies = [assistant_turn(str(text)[len(shared) :]) for text in pair]
        prompt = (
            with_system_prompt(item.system, as_messages(shared)) if item.system.strip() else shared
        )
        return replace(item, prompt=prompt, replies=replies)

    chosen, rejected = (assistant_turn(side) if isinstance(side, str) else side for side in pair)
    if prompted and all(side and side[0]["role"] == "assistant" for side in (chosen, rejected)):
        return replace(item, replies=[chosen, rejected])
    # Two whole conversations diverge at the last assistant turn that has the same history in both.
    turns = list(zip(chosen, rejected, strict=False))[: common_length(chosen, rejected) + 1]
    roles = [{turn["role"] for turn in both} for both in turns]
    forks = [index for index, speakers in enumerate(roles) if speakers == {"assistant"}]
    if not forks:
        cells.refuse("'chosen' and 'rejected' should be the same up to a turn of the assistant")
    prompt, replies = chosen[: forks[-1]], [chosen[forks[-1] :], rejected[forks[-1] :]]
    return replace(item, prompt=with_system_prompt(item.system, prompt), replies=replies, fields={})


def _with_replies(item: Item, count: int) -> Item:
    """The item with `count` replies, each of which ends with the assistant's last turn."""
    if item.supervises_prompt:
        turns = as_messages(item.prompt) + item.replies[0]
        *prompt, last = _up_to_last_answer(turns) or assistant_turn("")
        return replace(item, prompt=prompt, replies=[[last]])
    return replace(item, replies=[_up_to_last_answer(reply) for reply in item.replies[:count]])


def _up_to_last_answer(messages: Messages) -> Messages:
    answers = (index for index, turn in enumerate(messages, 1) if is_supervised(turn))
    return messages[: max(answers, default=0)]


_RESPONSE, _OUTPUT = ("completion", "response"), ("output", "response")
_ANY = ("prompts", "responses")
# The first format that fits a row is used.
FORMATS = (
    DataFormat("verl", ("prompt",), (("prompt",), ("reward_model",)), _verl, ("prompts",), True),
    DataFormat("prompts", ("prompt",), (), lambda item, cells, settings: item, ("prompts",)),
    DataFormat("prompt_completion", ("prompt",), (_RESPONSE,), _response_in(*_RESPONSE)),
    DataFormat("scored", _PROMPT, (_RESPONSE[::-1], ("reward",)), _scored, (*_ANY, "scores")),
    DataFormat(
        "preferences", _PAIRS_PROMPT, (("chosen",), ("rejected",)), _pair, (*_ANY, "pairs"), True
    ),
    DataFormat("messages", (), (("messages",),), _conversation_in("messages"), _ANY, True),
    DataFormat("vicuna", (), (("conversations",),), _conversation_in("conversations"), _ANY, True),
    DataFormat("orca", ("question",), (("response",),), _response_in("response")),
    DataFormat("alpaca", ("instruction",), (_OUTPUT,), _response_in(*_OUTPUT)),
    DataFormat("gsm8k", ("question",), (("answer",),), _gsm8k),
    DataFormat("raw_text", (), (("text",),), _raw_text, ("responses",), True),
)
