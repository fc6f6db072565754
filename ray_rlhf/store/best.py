"""A run's best step on disk, and the earlier ones that resuming may have to go back to."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from ray_rlhf.core.records import BestStep
from ray_rlhf.store.checkpoints import MANIFEST
from ray_rlhf.store.files import write_atomically
from ray_rlhf.store.finished import RESULT_MARKERS

BEST, EARLIER_BEST = "best", "earlier_best"
RECORD = "best.json"


def read_best(folder: Path) -> BestStep | None:
    """The record of the adapter or model in this folder, if that is complete."""
    if any((folder / marker).exists() for marker in RESULT_MARKERS.values()):
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads((folder / RECORD).read_bytes())
            return BestStep(stored["step"], stored["metric"], stored["value"])
    return None


class BestSteps:
    """`best/`, and in `earlier_best/` the best as of each checkpoint, if that is another step.

    A remote `best/` is deleted before it is replaced, so `upload` is called in between.
    """

    def __init__(self, run: Path, upload: Callable[[], None]) -> None:
        self.run, self.upload = run, upload
        self.path, self.earlier = run / BEST, run / EARLIER_BEST

    @property
    def current(self) -> BestStep | None:
        return read_best(self.path)

    def replace(self, best: BestStep, received: Path) -> None:
        write_atomically(received / RECORD, json.dumps(asdict(best), indent=2).encode())
        if current := self.current:
            self.earlier.mkdir(exist_ok=True)
            self.path.rename(self.earlier / str(current.step))
            self.prune()
            self.upload()
        received.rename(self.path)

    def rewind(self, step: int) -> None:
        """Go back to what was the best after this step."""
        if not (current := self.current) or current.step > step:
            shutil.rmtree(self.path, ignore_errors=True)
            if earlier := [at for at in self._earlier_steps() if at <= step]:
                self.upload()
                (self.earlier / str(max(earlier))).rename(self.path)
        self.prune()

    def prune(self) -> None:
        """Delete the earlier ones that no checkpoint needs."""
        current, earlier = self.current, self._earlier_steps()
        steps = [at for at in earlier if at < current.step] + [current.step] if current else earlier
        manifests = self.run.glob(f"checkpoints/step-*/{MANIFEST}")
        saved = [int(manifest.parent.name.removeprefix("step-")) for manifest in manifests]
        needed = {max((at for at in steps if at <= step), default=None) for step in saved}
        needed -= {current and current.step}
        for folder in self.earlier.glob("*"):
            if folder.name not in map(str, needed):
                shutil.rmtree(folder)
        with suppress(OSError):  # unless it is empty
            self.earlier.rmdir()

    def _earlier_steps(self) -> list[int]:
        return [best.step for best in map(read_best, self.earlier.glob("*")) if best]
