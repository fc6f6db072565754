"""Plans for trials. The data is read and tokenised again only where a setting changes it."""

from __future__ import annotations

import json
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ray_rlhf.config.paths import resolve_output_dir
from ray_rlhf.config.settings import Config
from ray_rlhf.config.syntax import Raw
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.storage import join_path
from ray_rlhf.data.rows import InMemory
from ray_rlhf.data.split import Split, split_rows
from ray_rlhf.driver.checks import check_config
from ray_rlhf.driver.inputs import Taken
from ray_rlhf.store.inheriting import inherit, with_template_date
from ray_rlhf.store.record import Record
from ray_rlhf.store.revision import Commits
from ray_rlhf.sweeps.settings import Sweep

if TYPE_CHECKING:
    from ray_rlhf.data.tokenized import TokenizedData
    from ray_rlhf.planning.plan import Plan


class Planned(NamedTuple):
    plan: Plan
    inputs: Record
    notes: list[str]


class Planner:
    """A trial's values go in, and its `Plan` comes out. All trials get the same inputs."""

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
        self.commits: Commits = {}
        self.taken: Taken = {}
        self.earlier: Raw = {}  # the settings of an earlier trial, for their date
        self.corners: list[Plan] = []  # together, they have every value of the space
        self.lock = threading.Lock()

    def config(
        self, values: dict[str, Any], stored: Record | None = None
    ) -> tuple[Config, list[str]]:
        """`stored` has the values of a trial that has begun."""
        config, _ = inherit(self.sweep.config(values), stored or {})
        held_out = self.eval_data is not None or config.data.holds_out
        if config.data.eval_fraction and any(key.startswith("data.train") for key in values):
            raise InputError(
                "trials with other data.train would hold out other rows; set data.eval"
            )
        config = config.model_copy(update={"output_dir": self.first_trial})
        return check_config(config, bool(held_out), self.commits)

    def plan(self, values: dict[str, Any], stored: Record | None = None) -> Planned:
        from ray_rlhf.driver.resuming import inputs_of
        from ray_rlhf.planning.plan import make_plan

        with self.lock:
            given, notes = self.config(values, stored)
            config = with_template_date(given, self.earlier)
            if not given.data.template_date:
                self.earlier = {"data": {"template_date": config.data.template_date}}
            split, key = self._split(config), _data_key(config)
            self.tokens_folder.mkdir(exist_ok=True)
            plan = make_plan(
                config,
                split,
                self.tokens_folder / str(len(self.tokenized)),
                self.tokenized.get(key),
            )
            self.tokenized[key] = plan.data
            return Planned(plan, inputs_of(plan, split, self.taken), split.notes + notes)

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
