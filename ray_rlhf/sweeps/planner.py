"""Plans for trials. The data is read and tokenised again only where a setting changes it."""

from __future__ import annotations

import json
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ray_rlhf.config.base import with_values
from ray_rlhf.config.paths import resolve_output_dir
from ray_rlhf.config.settings import Config
from ray_rlhf.data.rows import InMemory
from ray_rlhf.data.split import Split, split_rows
from ray_rlhf.errors import InputError
from ray_rlhf.runs.checks import check_config
from ray_rlhf.runs.template_date import with_template_date
from ray_rlhf.storage import join_path
from ray_rlhf.sweeps.settings import Sweep

if TYPE_CHECKING:
    from ray_rlhf.data.tokenized import TokenizedData
    from ray_rlhf.training.plan import Plan


class Planned(NamedTuple):
    plan: Plan
    held_out_hash: str | None
    notes: list[str]


class Planner:
    """A trial's values go in, and its `Plan` comes out."""

    def __init__(
        self, sweep: Sweep, data: InMemory | None, eval_data: InMemory | None, tokens_folder: Path
    ) -> None:
        self.sweep = sweep
        self.data = data
        self.eval_data = eval_data
        self.tokens_folder = tokens_folder
        self.first_trial = join_path(resolve_output_dir(sweep.settings.output_dir), "trials/001")
        self.splits: dict[str, Split | InputError] = {}
        self.tokenized: dict[str, TokenizedData] = {}
        self.date: str | None = None  # the same for all trials
        self.lock = threading.Lock()

    def config(self, values: dict[str, Any]) -> tuple[Config, list[str]]:
        config = self.sweep.config(values)
        held_out = self.eval_data is not None or config.data.holds_out
        if config.data.eval_fraction and any(key.startswith("data.train") for key in values):
            raise InputError(
                "trials with other data.train would hold out other rows; set data.eval"
            )
        # A resumed sweep takes `model.revision` from its first trial's folder.
        config = config.model_copy(update={"output_dir": self.first_trial})
        return check_config(config, bool(held_out))

    def plan(self, values: dict[str, Any]) -> Planned:
        from ray_rlhf.training.best import criterion_of
        from ray_rlhf.training.plan import make_plan

        config, notes = self.config(values)
        self.date = self.date or with_template_date(config, self.first_trial).data.template_date
        config = with_values(config, {"data.template_date": config.data.template_date or self.date})
        with self.lock:
            split, key = self._split(config), _data_key(config)
            self.tokens_folder.mkdir(exist_ok=True)
            plan = make_plan(
                config,
                split,
                self.tokens_folder / str(len(self.tokenized)),
                self.tokenized.get(key),
            )
            self.tokenized[key] = plan.data
        criterion_of(plan)  # it raises before any worker starts
        return Planned(plan, split.held_out_hash, split.notes + notes)

    def _split(self, config: Config) -> Split:
        if (key := _data_key(config)) not in self.splits:
            try:
                self.splits[key] = split_rows(config, self.data, self.eval_data)
            except InputError as error:
                self.splits[key] = error
        if isinstance(split := self.splits[key], InputError):
            raise split
        return split


def _data_key(config: Config) -> str:
    """All the settings that affect the tokenised data."""
    model = config.model.model_dump(exclude={"num_layers_unfrozen", "dtype"})
    use = config.algorithm.learns_from, config.classifies, bool(config.rewards)
    context = config.rollout.context_tokens, getattr(config.algorithm, "teacher", None)
    limits = config.rollout.max_new_tokens, context, config.eval.max_rows, config.eval_seed
    return json.dumps([model, config.model_dump(mode="json", include={"data", "env"}), use, limits])
