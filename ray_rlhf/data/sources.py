"""The data sets that `data.train` or `data.eval` names, and the items that their rows become."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ray_rlhf.config.data import DataSettings, DataSource, MixedSource
from ray_rlhf.data.files import SourceRow
from ray_rlhf.data.formats import column_names, read_item
from ray_rlhf.data.items import Item
from ray_rlhf.data.labels import read_labelled
from ray_rlhf.data.rows import Rows, read_rows


@dataclass(frozen=True)
class Source:
    """One data set. In a list of them, it gives each of its rows a `data_source` column."""

    rows: Rows
    settings: DataSettings
    number: int = 0
    name: str | None = None  # replaces a row's own `data_source`
    default_name: str | None = None  # for a row that has none
    spools_images: bool = True  # those given as bytes are moved out of memory

    def item(self, row: SourceRow, learns_from: str, allow_prompt_only: bool = False) -> Item:
        if learns_from == "labels":
            item = read_labelled(row, self.settings, allow_prompt_only)
        else:
            item = read_item(row, self.settings, learns_from, allow_prompt_only)
        if item.images and self.spools_images:
            item = replace(item, images=tuple(image.on_disk() for image in item.images))
        if self.default_name is None:
            return item
        name = self.name or item.columns.get("data_source") or self.default_name
        return replace(item, source=self.number, columns=item.columns | {"data_source": name})


def open_sources(
    given: DataSource | list[MixedSource],
    settings: DataSettings,
    splits: tuple[str, ...],
    lines_are_prompts: bool,
) -> list[Source]:
    def rows(source: DataSource, own: DataSettings) -> Rows:
        return read_rows(source, splits, lines_are_prompts, column_names(own))

    if not isinstance(given, list):
        return [Source(rows(given, settings), settings)]
    sources = []
    for number, (source, name) in enumerate(zip(given, source_names(given), strict=True)):
        replaced = {key: getattr(source, key) for key in ("columns", "prompt_template")}
        own = settings.model_copy(update={k: v for k, v in replaced.items() if v is not None})
        sources.append(Source(rows(source, own), own, number, source.name, name))
    return sources


def all_rows(sources: list[Source]) -> Iterator[tuple[Source, SourceRow]]:
    return ((source, row) for source in sources for row in source.rows)


def source_names(sources: list[MixedSource]) -> list[str]:
    """Each set's `name`, or else its file's. Where those collide, a folder or subset is added."""
    paths = [Path(source.path.removesuffix(".gz")) for source in sources]
    stems = [path.stem if path.is_absolute() else str(path) for path in paths]  # or a hub id
    names = []
    for source, path, stem in zip(sources, paths, stems, strict=True):
        part = source.subset or source.data_dir or source.split
        longer = f"{stem}/{part}" if part else f"{path.parent.name}/{path.stem}"
        names.append(source.name or (longer if stems.count(stem) > 1 else stem))
    return names
