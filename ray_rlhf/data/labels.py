"""Rows for KTO: single responses, each labelled good or bad. The label is the item's `reward`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ray_rlhf.config.data import DataSettings
from ray_rlhf.data.aliases import add_aliases
from ray_rlhf.data.cells import Cells
from ray_rlhf.data.files import SourceRow
from ray_rlhf.data.formats import read_item
from ray_rlhf.data.items import Item

_COLUMNS = ("label", "kto_tag")  # TRL's and LLaMA-Factory's
_LABELS = dict.fromkeys(("true", "yes", "1"), 1.0) | dict.fromkeys(("false", "no", "0", "-1"), 0.0)


def read_labelled(row: SourceRow, settings: DataSettings, allow_prompt_only: bool) -> Item:
    """The label is for the last turn only. A preference pair stays a pair until `unpaired`."""
    cells = Cells(row, settings.columns)
    add_aliases(cells)
    if cells.has("rejected"):
        return read_item(row, settings, "pairs")
    column = next(filter(cells.has, _COLUMNS), None)
    if column is None and allow_prompt_only:
        return read_item(row, settings, "prompts")
    if column is None:
        cells.refuse(
            f"the columns found are {cells.names}, but this method needs a 'label' of true or "
            "false, or 'chosen' and 'rejected'. data.columns renames, as in {label: thumbs_up}"
        )
    given = cells.get(column)
    if (label := _LABELS.get(str(given).strip().lower().removesuffix(".0"))) is None:
        cells.refuse(f"'{column}' should be true or false, yes or no, or 1 or 0, not {given!r:.80}")
    item = read_item(row, settings, "responses")
    if item.raw:
        cells.refuse("this method needs a prompt and a response, but the row has only 'text'")
    unused = [name for name in item.unused if name.strip().lower() != column]
    return replace(item, reward=label, supervises_prompt=False, unused=unused)


def unpaired(items: Iterable[Item]) -> Iterator[Item]:
    """Each pair becomes a good and a bad row. Rows are held out first, so no pair is divided."""
    for item in items:
        if len(item.replies) == 2:
            for reply, label in zip(item.replies, (1.0, 0.0), strict=True):
                yield replace(item, replies=[reply], reward=label, pair=item.replies)
        else:
            yield item
