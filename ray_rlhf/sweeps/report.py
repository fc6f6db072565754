"""A report on folders that may be sweeps, which get a leaderboard and plots beside their runs."""

from ray_rlhf.core.errors import InputError
from ray_rlhf.reporting.histories import local_records, read_histories
from ray_rlhf.reporting.page import page
from ray_rlhf.sweeps.folder import RECORDS, SweepFolder
from ray_rlhf.sweeps.leaderboard import Leaderboard
from ray_rlhf.sweeps.plots import sweep_plots


def render_report(uris: dict[str, str]) -> bytes:
    """`uris` has each folder's path or URI, by the name to show for it."""
    runs, sweeps = [], {}
    for name, uri in uris.items():
        with local_records(uri, RECORDS) as path:
            own = read_histories(name, path)
            if (path / RECORDS).is_file():
                objective, trials = SweepFolder(str(path)).results()
                board = Leaderboard(objective, list(trials[0].values) if trials else [], trials)
                sweeps[name] = board, list(sweep_plots(name, board, own))
            elif not own:
                raise InputError(f"there is no run, pipeline or sweep at {name}")
        runs += own
    return page(", ".join(uris), runs, sweeps)
