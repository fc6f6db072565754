"""What a run uploads and holds in memory as it gets longer. Its steps are made up."""

import json
import random
import shutil
import tracemalloc
from contextlib import suppress

import pytest

from ray_rlhf.core.errors import InputError, RunError
from ray_rlhf.core.records import (
    CHECKPOINT_TENSORS,
    CheckpointCounters,
    FilePiece,
    LoggedSample,
    StepResult,
)
from ray_rlhf.core.storage import Remote
from ray_rlhf.reporting.history import History, local_records
from ray_rlhf.store import journal, locks
from ray_rlhf.store.folder import RunFolder
from ray_rlhf.store.journal import Journal
from ray_rlhf.store.mirror import Mirror
from tests import kit

SAMPLE = LoggedSample("word " * 4000, "", [], [], 0.0, 1.0)
JUDGED = [
    {"type": "function", "path": "mine.py:vowels"},
    {"type": "function", "path": "mine.py:rare", "eval_only": True},
]


@pytest.fixture(autouse=True)
def _cache(project, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "cache"))


@pytest.fixture
def uploads(monkeypatch):
    """The size of each upload."""
    sizes, upload = [], Remote.upload

    def counted(remote, name, folder):
        sizes.append((folder / name).stat().st_size)
        upload(remote, name, folder)

    monkeypatch.setattr(Remote, "upload", counted)
    return sizes


def take_steps(folder, steps):
    for step in steps:
        folder.record(StepResult(step, {"loss": 1 / step}, [SAMPLE], []))
        with (folder.logs / "driver.log").open("a") as log:
            print("a line " * 1000, file=log)
        folder.receive(FilePiece(CHECKPOINT_TENSORS, bytes(20_000)))
        folder.save(CheckpointCounters(step, {}), {}, keep=2)


def test_ten_times_the_steps_upload_at_most_twelve_times_the_bytes(project, uploads):
    sent = {}
    for steps in (4, 40):
        with (folder := RunFolder(f"file://{project}/{steps}")).locked(print):
            folder.start(kit.settings(), {}, resuming=False)
            uploads.clear()
            take_steps(folder, range(1, steps + 1))
            live = kit.json_lines(project / f"{steps}/metrics.jsonl")
        sent[steps] = sum(uploads)
        assert len(live) == len(kit.json_lines(project / f"{steps}/samples.jsonl")) == steps
        assert not [name for name in kit.stored(folder.uri) if ".parts" in name]
    assert sent[40] <= 12 * sent[4]


def test_a_run_that_was_left_in_parts_is_read_and_resumed_whole(project, s3):
    uri = f"{s3}/run"
    with suppress(KeyboardInterrupt), (folder := RunFolder(uri)).locked(print):
        folder.start(kit.settings(), {}, resuming=False)
        take_steps(folder, range(1, 4))
        raise KeyboardInterrupt
    assert any(name.startswith(".parts/samples.jsonl/") for name in kit.stored(uri))
    with local_records(uri) as copy:
        assert [line["step"] for line in kit.json_lines(copy / "samples.jsonl")] == [1, 2, 3]
    for path in folder.path.glob("*.jsonl"):
        path.unlink()
    shutil.rmtree(folder.checkpoints.path)
    with (folder := RunFolder(uri)).locked(print):
        take_steps(folder, [4])
    lines = kit.json_lines(kit.download(uri, project / "copy") / "samples.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3, 4]


def fail_to_upload(*_):
    raise OSError("503")


@pytest.fixture
def unsent(project, monkeypatch):
    """The URI of a run whose third checkpoint could not be uploaded."""
    uri = f"file://{project}/run"
    with monkeypatch.context() as outage:
        with pytest.raises(RunError, match="503"), (folder := RunFolder(uri)).locked(print):
            folder.start(kit.settings(), {}, resuming=False)
            take_steps(folder, [1, 2])
            outage.setattr(Remote, "upload", fail_to_upload)
            take_steps(folder, [3])
        with pytest.raises(InputError, match="503"), RunFolder(uri).locked(print):
            pass
    return uri


def test_a_start_after_failed_uploads_sends_the_newer_checkpoint(project, unsent):
    with (folder := RunFolder(unsent)).locked(print):
        assert (folder.checkpoints.path / "step-000003/manifest.json").exists()
        assert "checkpoints/step-000003/manifest.json" in kit.stored(unsent)
        take_steps(folder, [4])
    assert [line["step"] for line in kit.json_lines(project / "run/samples.jsonl")] == [1, 2, 3, 4]


@pytest.mark.parametrize("deleted", [False, True])
def test_an_unsent_checkpoint_is_kept_aside_if_the_run_has_changed(
    project, unsent, monkeypatch, deleted
):
    if deleted:
        (project / "run/config.yaml").unlink()
    else:
        with monkeypatch.context() as elsewhere:
            elsewhere.setenv("XDG_CACHE_HOME", str(project / "another machine"))
            with (folder := RunFolder(unsent)).locked(print):
                take_steps(folder, [3, 4])
    said = []
    with (folder := RunFolder(unsent)).locked(said.append):
        assert folder.journal.last_step == (2 if deleted else 4)
    (kept,) = project.glob("cache/ray-rlhf/*-unsent-*")
    assert (kept / "checkpoints/step-000003/manifest.json").exists() and str(kept) in said[0]


class KilledError(BaseException):
    pass


def test_a_kill_at_any_request_leaves_a_growing_file_as_it_was_or_as_it_is(project, monkeypatch):
    def perhaps_killed(request):
        def call(*arguments):
            if rng.random() < 0.15:
                raise KilledError
            request(*arguments)

        return call

    def pulled():
        mirror = Mirror(lease.remote, lease, path.parent)
        if rng.random() < 0.5:  # or else it starts on a machine without the working copy
            with suppress(KilledError):
                mirror.recover(print)
        mirror = Mirror(lease.remote, lease, path.parent)
        mirror.pull([path.name])
        return mirror

    rng, path = random.Random(0), project / "copy/samples.jsonl"
    path.parent.mkdir()
    (path.parent / locks.LOCK).touch()
    lease, stored = locks.Lease(Remote(f"file://{project}/run"), "token"), None
    with lease.held(print), monkeypatch.context() as patch:
        for name in ("upload", "delete"):
            patch.setattr(Remote, name, perhaps_killed(getattr(Remote, name)))
        mirror = pulled()
        for _ in range(100):
            change = rng.choices(["add", "cut", "cut and add", "delete"], [8, 2, 2, 1])[0]
            with path.open("ab") as file:
                if "cut" in change:
                    file.truncate(max(file.tell() - rng.randint(1, 30), 0))
                if "add" in change:
                    file.write(rng.randbytes(rng.randint(30, 60)))
            if change == "delete":
                path.unlink()
            now = path.read_bytes() if path.exists() else None
            try:
                mirror.push(whole=rng.random() < 0.2)
                possible = [now]
            except KilledError:
                possible = [stored, now]
            stored = now
            if possible[1:] or rng.random() < 0.3:
                mirror = pulled()
                stored = path.read_bytes() if path.exists() else None
                assert stored in possible


@pytest.mark.parametrize("seed", range(12))
def test_recent_steps_are_found_from_the_end_among_damaged_lines(project, monkeypatch, seed):
    monkeypatch.setattr(journal, "_BLOCK_BYTES", 16)
    rng, records = random.Random(seed), Journal(project)
    steps = sorted(rng.choices(range(8), k=rng.randint(0, 12)))
    lines = [json.dumps({"step": step, "x" * rng.randint(1, 50): 1}) + "\n" for step in steps]
    for damaged in rng.sample(["\n", "[1]\n", '{"step": "a"}\n', "{\n"], 2):
        lines.insert(rng.randint(0, len(lines)), damaged)
    records.metrics.write_text("".join(lines) + rng.choice(["", '{"step": 9, "lo']))
    at = rng.randrange(8)
    assert records.last_step == max(steps, default=None)
    assert [step for step, _ in records.each_step(at)] == [step for step in steps if step >= at]
    records.cut_after(at)
    records.record(StepResult(9, {}, [], []))
    assert [step for step, _ in records.each_step()] == [*(s for s in steps if s <= at), 9]


def test_resuming_and_the_report_hold_no_log_in_memory(project):
    config, records = kit.settings(rewards=JUDGED), Journal(project)
    steps = [{"step": step} for step in range(1, 2001)]
    kit.write_lines(records.metrics, [at | {"loss": at["step"], "x" * 1000: 0} for at in steps])
    kit.write_lines(records.samples, [at | vars(SAMPLE) | {"prompt": "a" * 1000} for at in steps])
    tracemalloc.start()
    try:
        records.cut_after(1999)
        assert records.last_step == records.unevaluated(1999).step == 1999
        history = History("run", config, records.each_step(), records.first_and_last_samples())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < records.metrics.stat().st_size / 4 and list(history.samples) == [1, 1999]
    xs, ys = history.curve("step", "loss")
    assert xs == ys == [*(4 * n + 2.5 for n in range(499)), 1998]


def test_a_judge_that_falls_slowly_over_many_evaluations_is_still_noticed():
    errors = {"eval/stderr": 1, "eval/rare_stderr": 1}
    steps = ((n, errors | {"eval/reward": n / 100, "eval/rare": -n / 100}) for n in range(500))
    (warning,) = History("run", kit.settings(rewards=JUDGED), steps, {}).warnings
    assert warning.step == 425 and "'rare' went from 0 to -4.25" in warning.text
