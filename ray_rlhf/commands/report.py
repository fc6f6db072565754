"""`report`: runs, pipelines and sweeps as one HTML page."""

import os
from pathlib import Path

from ray_rlhf.config.paths import expanded
from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.storage import is_uri, join_path
from ray_rlhf.reporting.live import stored_status
from ray_rlhf.store.files import write_atomically, write_into
from ray_rlhf.store.output import REPORT
from ray_rlhf.sweeps.report import render_report


def write_report(uris: list[str], out: str | None) -> str:
    """Returns where it went: by default into the one folder given, or else the working one."""
    if out and not out.lower().endswith((".html", ".htm")):
        raise InputError(f"--out should name an .html file, not {out}")
    folder = expanded(uris[0])
    # In place of a folder's own report it keeps the status, so that an open page goes on reloading.
    status = None if out or uris[1:] or is_uri(folder) else stored_status(Path(folder, REPORT))
    content = render_report(dict(zip(_names(uris), uris, strict=True)), status)
    try:
        if out or uris[1:]:
            write_atomically(path := Path(expanded(out or REPORT)).absolute(), content)
            return str(path)
        write_into(folder, REPORT, content)
    except OSError as error:
        raise InputError(f"cannot write the report: {first_line(error)}; give --out") from None
    return join_path(folder, REPORT)


def _names(uris: list[str]) -> list[str]:
    """The folders' names, or their whole paths if two names are the same."""
    whole = [u.partition("?")[0] if is_uri(u) else os.path.realpath(expanded(u)) for u in uris]
    last = [Path(uri).name for uri in whole]
    return last if len(set(last)) == len(set(whole)) else whole
