"""A sweep's folder: sweep.json, trials.csv and best.yaml. Each trial has a run folder in it."""

import json
from dataclasses import asdict
from typing import Any

from ray_rlhf.config import migrations
from ray_rlhf.config.documents import to_yaml
from ray_rlhf.config.secrets import has_secrets
from ray_rlhf.config.syntax import Raw
from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.storage import join_path
from ray_rlhf.store.files import write_atomically
from ray_rlhf.store.output import REPORT, OutputFolder
from ray_rlhf.sweeps.objective import Objective
from ray_rlhf.sweeps.trial import Details, Reading, Trial

FORMAT = 2
RECORDS, TABLE, BEST = "sweep.json", "trials.csv", "best.yaml"


class SweepFolder(OutputFolder):
    contents = (RECORDS, TABLE, BEST, "logs", REPORT)

    def trial_uri(self, trial: Trial) -> str:
        return join_path(self.uri, f"trials/{trial.name}")

    def check(self) -> None:
        for name in (TABLE, BEST, "trials", "config.yaml"):
            if (self.path / name).exists() and not (self.path / RECORDS).exists():
                raise InputError(
                    f"output_dir: {self.uri} holds a {name} that is not from a sweep; "
                    "choose another folder"
                )

    def results(self) -> tuple[Objective, list[Trial]]:
        stored, trials = self._read()
        basis = stored["basis"]
        return Objective(
            basis["metric"], 1 if basis["mode"] == "max" else -1, stored["max_kl"]
        ), trials

    def read(self) -> tuple[dict[str, Any], list[Trial]]:
        """The record of the inputs that the stored trials share, and the trials."""
        stored, trials = self._read()
        return stored["basis"], trials

    def commits(self) -> dict[str, str]:
        """Those of the hub's models and data sets, for all trials."""
        return dict(self._read()[0].get("commits", {}))

    def _read(self) -> tuple[dict[str, Any], list[Trial]]:
        if not (path := self.path / RECORDS).exists():
            return {"basis": {}}, []
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] > FORMAT:
                raise InputError(
                    f"{RECORDS} has format {stored['format']}, and this ray-rlhf reads up to "
                    f"format {FORMAT}; upgrade it"
                )
            trials = [Trial(**fields) for fields in stored["trials"]]
            for trial in trials:
                trial.readings = [Reading(*reading) for reading in trial.readings]
            for trial, details in zip(trials, stored.get("details", ()), strict=False):
                trial.details = _details(**details)
            return {"max_kl": None} | stored | {"basis": migrations.sweep_record(stored)}, trials
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{join_path(self.uri, RECORDS)} is damaged ({first_line(error)}); restore it, or "
                "choose another output_dir"
            ) from None

    def write(
        self,
        basis: dict[str, Any],
        commits: dict[str, str],
        objective: Objective,
        trials: list[Trial],
        table: str,
        best: Raw | None,
        private: bool,
    ) -> None:
        """`private` says that the sweep's settings or its space hold a secret."""
        records = [asdict(trial) for trial in trials]
        details = [record.pop("details") for record in records]
        stored = {
            "format": FORMAT,
            "basis": basis,
            "commits": commits,
            "max_kl": objective.max_kl,
            "trials": records,
            "details": details,
        }
        with self._writing():
            write_atomically(self.path / RECORDS, json.dumps(stored).encode(), private=private)
            write_atomically(self.path / TABLE, table.encode())
            if best:
                text = to_yaml(best)
                write_atomically(self.path / BEST, text.encode(), private=has_secrets(best))
            else:
                (self.path / BEST).unlink(missing_ok=True)
            self._upload()


def _details(baseline: list[Any] | None, scores: dict[str, Any], **rest: Any) -> Details:
    by_step = {int(step): values for step, values in scores.items()}
    return Details(baseline=Reading(*baseline) if baseline else None, scores=by_step, **rest)
