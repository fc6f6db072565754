"""A sweep's record of its inputs. Its trials compare only for as long as those stay the same."""

import json
import re
from pathlib import Path

from ray_rlhf.config import migrations
from ray_rlhf.config.secrets import has_secrets
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.storage import local_path
from ray_rlhf.driver.inputs import up_to_date
from ray_rlhf.store.checkpoints import Checkpoints
from ray_rlhf.store.record import (
    CONTENT,
    Change,
    Record,
    changes,
    changes_scores,
    is_fingerprint,
    listed,
    recorded_settings,
)
from ray_rlhf.sweeps.folder import SweepFolder
from ray_rlhf.sweeps.objective import Objective
from ray_rlhf.sweeps.planner import Planned
from ray_rlhf.sweeps.settings import Sweep

# What scores a trial. Only the user can know whether a server at a new address is the same one.
_SCORING = re.compile(
    r"(?!.*\.(url|mcp|timeout)$)(rewards|env|eval|data\.eval|algorithm\.teacher).*"
)


def sweep_record(sweep: Sweep, objective: Objective, planned: list[Planned]) -> Record:
    """The first point's record, with the fingerprints of all the points, which cover the space."""
    config, found = planned[0].plan.config, dict[str, set[str]]()
    for name, value in (entry for point in planned for entry in point.inputs.items()):
        if is_fingerprint(value):
            found.setdefault(name, set()).add(value)
    record = recorded_settings(config) | {name: " ".join(sorted(found[name])) for name in found}
    for dotted, span in sweep.settings.space.items():
        record[f"space.{dotted}"] = span.model_dump_json(exclude_none=True)
    return record | {
        "metric": objective.metric,
        "mode": "max" if objective.sign > 0 else "min",
        "train.steps": config.train.steps,
    }


def sweep_changes(
    folder: SweepFolder, sweep: Sweep, objective: Objective, planned: list[Planned]
) -> list[Change]:
    """How the inputs differ from those of the sweep that is stored in the folder."""
    (stored, trials), plan = folder.read(), planned[0].plan
    is_former = migrations.is_former(stored)
    now = sweep_record(sweep, objective, planned[:1] if is_former else planned)
    if is_former and (trained := [trial for trial in trials if trial.steps]):
        run = Path(local_path(folder.trial_uri(trained[0])))
        stored = migrations.with_trials_code(
            stored, Checkpoints(run / "checkpoints").record() or {}
        )
        if stored.get("data.eval") == CONTENT + migrations.sweep_held_out(plan.data.held_out):
            stored["data.eval"] = now.get("data.eval")
        stored = up_to_date(stored, now, plan.config, run)
        searched = tuple(f"{dotted}." for dotted in sweep.settings.space)
        stored |= {name: now.get(name) for name in stored if f"{name}.".startswith(searched)}
    secret = secret_ranges(stored) | secret_ranges(now)
    return [
        change._replace(text=f"{change.name} has changed") if change.name in secret else change
        for change in changes(stored, now, plan.config)
        if change.effect
    ]


def check_can_resume(
    folder: SweepFolder, objective: Objective, config: Config, found: list[Change]
) -> None:
    """Not even by force are trials ranked together that were scored in different ways."""

    def rescores(name: str) -> bool:
        return bool(_SCORING.fullmatch(name)) and changes_scores(name, objective.metric, config)

    rescoring = [
        change
        for change in found
        if change.name == "metric" or rescores(change.name.removeprefix("space."))
    ]
    if rescoring or config.train.resume != "force":
        ways = "Undo that, choose another output_dir, or add train.resume=force"
        if rescoring:
            ways = (
                "New trials would not compare with its own; undo that, or choose another output_dir"
            )
        raise InputError(
            f"cannot resume the sweep in {folder.uri}, as {listed(rescoring or found)}. {ways}"
        )


def secret_ranges(record: Record) -> set[str]:
    """The names of the space's ranges that have a secret among their choices."""
    return {
        name
        for name, span in record.items()
        if name.startswith("space.")
        for value in json.loads(span).get("choice", ())
        if has_secrets({name.removeprefix("space."): value})
    }
