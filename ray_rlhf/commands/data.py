"""`data`: showing a run's rows as the model will see them."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from rich.text import Text

from ray_rlhf.config.paths import input_paths
from ray_rlhf.config.settings import Config
from ray_rlhf.core.importing import import_libraries
from ray_rlhf.core.records import Prompt, Tokens, TrainingExample
from ray_rlhf.data.disk_dataset import temporary_file
from ray_rlhf.data.split import split_rows
from ray_rlhf.driver.checks import with_inputs_found
from ray_rlhf.reporting.terminal import Terminal, printable

_SHOWN = 3


def show_data(config: Config, as_json: bool, rows: int | None) -> None:
    others = [
        str(path)
        for name, path in input_paths(config)
        if not name.startswith(("model", "data", "env"))
    ]
    config = with_inputs_found(config, skip=others)
    split = split_rows(config)

    import_libraries()
    from ray_rlhf.models.loading.base import base_skeleton
    from ray_rlhf.planning.plan import tokenize_split, with_headers
    from ray_rlhf.reporting.library_logs import LibraryLogs
    from ray_rlhf.text.detokenizer import Detokenizer

    with LibraryLogs().capturing(), temporary_file() as tokens_path:
        config = with_headers(config, split.conversational)
        base = base_skeleton(config.model, config.classifies)
        data = tokenize_split(config, base, split, tokens_path)
        decode = Detokenizer(base.tokenizer).decode
        if as_json:
            print(*data.describe(), *split.notes, sep="\n", file=sys.stderr)
            for about, tokens in _sequences(islice(data.train, rows)):
                line = {"text": decode(tokens.ids), "input_ids": tokens.ids}
                if tokens.images:
                    about["images"] = [{"sha256": x.key, "size": x.size} for x in tokens.images]
                print(json.dumps(line | {"loss_mask": tokens.mask} | about))
            return
        terminal = Terminal()
        for about, tokens in _sequences(islice(data.train, rows or _SHOWN)):
            labels = ", ".join(f"{key} {value}" for key, value in about.items())
            labels += "".join(", an image of {}×{}".format(*x.size) for x in tokens.images)
            terminal.console.rule(Text(f"{labels}, {len(tokens.ids)} tokens"), align="left")
            marked, shown, ids = Text(), 0, tokens.ids
            for start, end in [*tokens.spans, (len(ids),) * 2]:
                context = decode(ids[shown:start], ids[:shown])
                marked.append(printable(_with_runs_counted(context) if tokens.images else context))
                if end > start:
                    in_loss = printable(decode(ids[start:end], ids[:start]))
                    marked.append(f"⟦{in_loss}⟧", style="bold green")
                shown = end
            terminal.console.print(marked, soft_wrap=True)
        terminal.console.rule()
        terminal.say(*data.describe(), *split.notes, _legend(config))


def _with_runs_counted(text: str) -> str:
    """An image's placeholders would fill the screen."""
    runs = re.compile(r"(<[^<>\s]+>)\1+")
    return runs.sub(lambda run: f"{run[1]}×{len(run[0]) // len(run[1])}", text)


def _sequences(rows: Iterable[Prompt | TrainingExample]) -> Iterator[tuple[dict[str, Any], Tokens]]:
    for number, row in enumerate(rows, 1):
        if isinstance(row, Prompt):
            yield {"row": number}, Tokens(row.ids, [], images=row.images)
        elif len(row.sequences) == 2:
            for side, tokens in zip(("chosen", "rejected"), row.sequences, strict=True):
                yield {"row": number, "side": side}, tokens
        else:
            scored = {} if row.reward is None else {"reward": row.reward}
            yield {"row": number} | scored, row.sequences[0]


def _legend(config: Config) -> str:
    if config.online and config.has_agent:
        return "The agent writes its own prompts from each row. The loss falls on the model's turns"
    if config.online and config.has_environment:
        return (
            "The environment's `reset` may add to each prompt. The loss falls on the model's turns"
        )
    if config.online:
        return "The loss falls on what the model samples after each prompt"
    if config.classifies:
        return "Each text gets one score, once it has been read through its ⟦last token⟧"
    return "The loss falls on the ⟦marked text⟧"
