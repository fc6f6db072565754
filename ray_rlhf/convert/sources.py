"""Other trainers' lists of data sets as our sources."""

from pathlib import Path

from ray_rlhf.config.syntax import Raw
from ray_rlhf.convert.draft import Draft
from ray_rlhf.data.files import PARSERS, file_type

# `datasets.load_dataset` takes these in place of a path, with the paths in `data_files`.
_FILE_LOADERS = ("json", "csv", "parquet", "text")


def from_load_dataset(draft: Draft, entry: Raw) -> list[Raw]:
    """Our sources for the arguments of `datasets.load_dataset`, which are taken out of `entry`."""
    path, files = entry.pop("path"), entry.pop("data_files", None)
    parts = {"subset": "name", "data_dir": "data_dir", "split": "split"}
    source = {ours: entry.pop(theirs) for ours, theirs in parts.items() if entry.get(theirs)}
    if files and path not in _FILE_LOADERS and not is_file(path):
        draft.to_fix(f"{path}: data_files cannot choose files; download {files}, and name them.")
    elif files and not is_file(path):
        files = files[source.pop("split", "train")] if isinstance(files, dict) else files
        names = [files] if isinstance(files, str) else files
        return [located(draft, name, source) for name in names]
    return [located(draft, path, source)]


def located(draft: Draft, path: str, parts: Raw) -> Raw:
    """A source with its `subset`, `data_dir` and `split`. A file has none of those."""
    parts = {key: value for key, value in parts.items() if value}
    if "://" in path or path in _FILE_LOADERS:
        draft.to_fix(f"{path} is no file, folder or hub id; download the data, and name its files.")
    if not is_file(path):
        return {"path": path} | parts
    if parts.get("split", "train") != "train":
        draft.to_fix(f"{path} is read whole, since a file has no split '{parts['split']}'.")
    return {"path": path}


def is_file(path: str) -> bool:
    return file_type(Path(path)) in PARSERS


def put_sources(draft: Draft, key: str, sources: list[Raw]) -> None:
    """Set `data.train` or `data.eval`. Only the entries of a list can have their own columns."""
    if not sources:
        if key == "train":
            draft.to_fix("add data.train.")
        return
    is_plain = len(sources) == 1 and not sources[0].keys() & {"columns", "weight"}
    draft.put(f"data.{key}", sources[0] if is_plain else sources)


def with_columns(source: Raw, columns: dict[str, str | None]) -> Raw:
    """`columns` has their name for each of ours, or None."""
    renamed = {ours: theirs for ours, theirs in columns.items() if theirs not in (None, ours)}
    return source | {"columns": renamed} if renamed else source
