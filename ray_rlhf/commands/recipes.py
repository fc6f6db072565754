"""`recipes`: listing those that ship with the package, and copying one to edit."""

import shutil
from pathlib import Path

from ray_rlhf.config.base import suggest
from ray_rlhf.config.loading import RECIPES, recipe_files
from ray_rlhf.config.paths import strings
from ray_rlhf.config.syntax import read_yaml
from ray_rlhf.core.errors import InputError


def recipe_lines() -> list[str]:
    firsts = {
        name: path.read_text("utf-8").partition("\n")[0] for name, path in recipe_files().items()
    }
    return [f"{name:<24}{first.removeprefix('# ')}" for name, first in firsts.items()]


def copy_recipe(name: str, folder: Path) -> list[Path]:
    """Copy a recipe and the data and code that it names. No file is overwritten."""
    if not (recipe := recipe_files().get(name)):
        raise InputError(f"there is no recipe '{name}'; {suggest(name, recipe_files())}")
    # A value may be a file, or a file and a function in it.
    named = [RECIPES / owner[key].partition(":")[0] for _, owner, key in strings(read_yaml(recipe))]
    folders = RECIPES / "data", RECIPES / "envs"
    sources = dict.fromkeys([recipe, *(path for path in named if path.parent in folders)])
    copies = {source: folder / source.relative_to(RECIPES) for source in sources}
    try:
        for source, copy in copies.items():
            if copy.exists() and copy.read_bytes() != source.read_bytes():
                raise InputError(f"{copy} exists, and is not the recipe's; choose another folder")
        for source, copy in copies.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
    except OSError as error:
        raise InputError(f"cannot copy the recipe into {folder}: {error.strerror}") from None
    return list(copies.values())
