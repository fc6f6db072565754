"""Keeping the libraries' logging, warnings and progress bars off the terminal."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from logging.handlers import MemoryHandler
from pathlib import Path

from transformers.utils import logging as hf_logging

# These write to the terminal themselves; the others' records reach the root logger, "".
_LOGGERS = ("", "transformers", "huggingface_hub", "datasets", "ray")


class LibraryLogs(MemoryHandler):
    """Buffers the libraries' log records until `write_to` gives it a file."""

    def __init__(self) -> None:
        super().__init__(capacity=1)

    def write_to(self, path: Path) -> None:
        target = logging.FileHandler(path, encoding="utf-8")
        target.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s %(message)s"))
        self.setTarget(target)
        self.flush()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """The streams themselves are left alone, so a debugger or a reward's `print` works."""
        with ExitStack() as undo:
            undo.callback(lambda: self.target.close() if self.target else None)
            for logger in map(logging.getLogger, _LOGGERS):
                undo.callback(setattr, logger, "handlers", logger.handlers)
                undo.callback(setattr, logger, "propagate", logger.propagate)
                logger.handlers, logger.propagate = [self], False
            logging.captureWarnings(True)
            undo.callback(logging.captureWarnings, False)
            if hf_logging.is_progress_bar_enabled():
                hf_logging.disable_progress_bar()
                undo.callback(hf_logging.enable_progress_bar)
            yield
