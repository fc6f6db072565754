"""Plans for trials. The data is read and tokenised again only where a setting changes it."""

from __future__ import annotations

import json
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ray_rlhf.commands.train import checked
from ray_rlhf.config.settings import Config
from ray_rlhf.config.sweeps import Sweep
from ray_rlhf.data.rows import InMemory
from ray_rlhf.data.split import Split, split_rows
from ray_rlhf.errors import InputError

if TYPE_CHECKING:
    from ray_rlhf.data.sets import Sets
    from ray_rlhf.training.plan import Plan


class Planned(NamedTuple):
    plan: Plan
    held_out_hash: str | None
    notes: list[str]


class Planner:
    def __init__(
        self, sweep: Sweep, data: InMemory | None, eval_data: InMemory | None, spools: Path
    ) -> None:
        self.sweep, self.data, self.eval_data, self.spools = sweep, data, eval_data, spools
        self.splits: dict[str, Split | InputError] = {}
        self.sets: dict[str, Sets] = {}
        self.busy = threading.Lock()

    def config(self, values: dict[str, Any]) -> tuple[Config, list[str]]:
        config = self.sweep.config(values)
        held_out = self.eval_data is not None or config.data.eval or config.data.eval_fraction
        if config.data.eval_fraction and any(key.startswith("data.train") for key in values):
            raise InputError(
                "trials with other data.train would hold out other rows; set data.eval"
            )
        return checked(config, bool(held_out))

    def plan(self, values: dict[str, Any]) -> Planned:
        from ray_rlhf.training.plan import make_plan

        config, notes = self.config(values)
        with self.busy:
            split, key = self._split(config), _tokens_follow_from(config)
            self.spools.mkdir(exist_ok=True)
            plan = make_plan(config, split, self.spools / str(len(self.sets)), self.sets.get(key))
            self.sets[key] = plan.data
        return Planned(plan, split.held_out_hash, split.notes + notes)

    def _split(self, config: Config) -> Split:
        if (key := _tokens_follow_from(config)) not in self.splits:
            try:
                self.splits[key] = split_rows(config, self.data, self.eval_data)
            except InputError as error:
                self.splits[key] = error
        if isinstance(split := self.splits[key], InputError):
            raise split
        return split


def _tokens_follow_from(config: Config) -> str:
    model = config.model.model_dump(exclude={"num_layers_unfrozen", "dtype"})
    use = config.algorithm.learns_from, config.classifies, bool(config.rewards)
    limits = config.rollout.max_new_tokens, config.eval.max_rows, config.eval_seed
    return json.dumps([model, config.data.model_dump(mode="json"), use, limits])
