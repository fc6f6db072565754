import html
import os
import re
import shutil
import subprocess
import time

import pytest

import ray_rlhf
from ray_rlhf.reporting import live
from ray_rlhf.reporting.history import Histories
from ray_rlhf.store.journal import Journal
from ray_rlhf.sweeps.report import render_report
from tests import kit

HOSTILE = "</script><img src=x onerror=\"console.error('ran')\"><b>&amp; {{ 7 * 7 }} <!--"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["unshare", "--net", "--map-root-user"]
FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking"
FLAGS += " disable-component-update disable-sync enable-logging=stderr dump-dom"
FLAGS += " window-size=1400,5500"  # only the plots on the screen are drawn


def train(*overrides):
    return ray_rlhf.train("tiny.yaml", ["cluster.inline=true", *overrides])


def in_a_browser(page, profile):
    """The page once its scripts have run, and what they wrote to the console."""
    cut_off = shutil.which("unshare") and subprocess.run([*OFFLINE, "true"]).returncode == 0
    command = [*OFFLINE * bool(cut_off), CHROMIUM, *(f"--{flag}" for flag in FLAGS.split())]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={profile}"]
    command += ["--no-sandbox"] * bool(cut_off or os.geteuid() == 0)
    done = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    console = [line for line in done.stderr.splitlines() if ":CONSOLE" in line]
    return done.stdout, [line for line in console if "source: chrome://" not in line]


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_with_no_network_the_plots_draw_and_users_text_stays_text(project, tmp_path):
    for name, prompt in ("prompts.jsonl", "the"), ("eval_prompts.jsonl", HOSTILE):
        kit.write_lines(project / name, [{"prompt": prompt, "answer": f"4{HOSTILE}", HOSTILE: 1}])
    runs = train("output_dir=<b>one"), train("output_dir=two", "lora.rank=2")
    sweep = {"base": "offline.yaml", "trials": 2, "space": {"lora.rank": {"choice": [1, 2]}}}
    folders = {folder.name: str(folder) for folder in (*runs, ray_rlhf.sweep(sweep))}
    killed = live.Status("running", time.time() - 200, 10)
    (project / "report.html").write_bytes(render_report(folders, killed))
    shown, console = in_a_browser(project / "report.html", tmp_path / "profile")

    assert console == []
    found = re.findall(r"<figcaption>(.*?)</figcaption>(.*?)</figure>", shown, re.DOTALL)
    figures = {re.sub("</?small>", "", title): drawn for title, drawn in found}
    assert all('class="trace scatter' in drawn for drawn in figures.values())
    assert not any('<g class="legend"' in drawn for drawn in figures.values())
    wanted = {"Reward against KL reward/mean", "Losses eval/loss", "Seconds by phase time/step"}
    assert figures.keys() >= wanted | {"eval/loss against lora.rank"}
    reward = figures["Reward eval/reward"]
    assert reward.count('class="trace scatter') == 2
    assert ">&lt;b&gt;one rank=16<" in reward and ">two rank=2<" in reward
    assert ">sweep/002 rank=2<" in figures["Losses loss"]
    texts = set(map(html.unescape, re.findall(r'<div class="text">([^<]*)</div>', shown)))
    assert {HOSTILE, f"4{HOSTILE}"} <= texts and "<small>vowels " in shown
    assert f"<dt>{html.escape(HOSTILE, quote=False)}</dt>" in shown
    assert "<td>lora.rank</td><td>16</td><td>2</td>" in shown
    assert re.findall(r'class="answer" data-run="([^"]*)"', html.unescape(shown)) == [
        *("<b>one", "two")
    ]
    assert '<span id="silent">' in shown and '<span id="alive" hidden' in shown


WATCHER = """
import time
from pathlib import Path
from ray_rlhf.reporting.live import stored_status

class Watcher:
    def __init__(self, report, wanted):
        self.report, self.wanted = Path(report), wanted

    def on_step(self, step, metrics):
        assert stored_status(self.report).state == "running"
        deadline = time.monotonic() + 60
        while step == 2 and self.wanted not in self.report.read_text():
            assert time.monotonic() < deadline
            time.sleep(0.05)
"""


@pytest.fixture
def watcher(project, monkeypatch):
    """Settings for a callback that waits at step 2 until a report has some text."""
    monkeypatch.setattr(live, "pause_after", lambda *_: 0.2)
    (project / "watcher.py").write_text(WATCHER)
    return lambda **args: [{"path": "watcher.py:Watcher", "args": args}]


def test_a_runs_report_is_there_from_its_first_step_and_follows_it(project, watcher):
    callbacks = watcher(report="runs/offline/report.html", wanted="step 2 of 3")
    report = ray_rlhf.train("offline.yaml", [f"callbacks={callbacks}"]) / "report.html"
    assert live.stored_status(report).state == "finished" and "step 3 of 3" in report.read_text()


def test_a_sweeps_report_follows_its_trials_which_write_theirs_once(project, watcher):
    settings = {"callbacks": watcher(report="live/report.html", wanted="<td>running</td>")}
    sweep = {"base": "offline.yaml", "settings": settings, "output_dir": "live", "trials": 1}
    folder = ray_rlhf.sweep(sweep | {"space": {"lora.rank": {"choice": [1, 2]}}})
    assert "The best is trial 001" in (folder / "report.html").read_text()
    assert {live.stored_status(x).state for x in folder.rglob("report.html")} == {"finished"}


@pytest.mark.parametrize("remote", [False, True])
def test_refreshing_takes_a_small_share_of_any_run(remote):
    for cost in (0.01, 1, 100):
        for age in (0, 1e3, 1e6):
            assert live.pause_after(cost, age, remote) >= max(50 * cost, 60 if remote else 10)


def test_an_interrupted_run_says_so_also_in_a_report_that_is_written_again(project):
    (project / "stop.py").write_text("class Stop:\n def on_step(*_): raise KeyboardInterrupt")
    with pytest.raises(KeyboardInterrupt):
        ray_rlhf.train("offline.yaml", ["callbacks=[stop.py:Stop]"])
    kit.command("report", "runs/offline")
    assert "The run was interrupted" in (project / "runs/offline/report.html").read_text()


def test_only_new_steps_are_read_unless_the_run_has_gone_back(project):
    (project / "run").mkdir()
    shutil.copy("offline.yaml", "run/config.yaml")
    histories, seen = Histories(), []
    for losses in ([1], [1, 2, 3], [1, 5, 6, 7], [1]):
        lines = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
        kit.write_lines(project / "run/metrics.jsonl", lines)
        seen += histories.read("run", project / "run")
        assert seen[-1].curve("step", "loss")[1] == losses
    assert seen[0] is seen[1] is not seen[2]


def test_the_worst_rows_are_of_all_that_were_evaluated_with_the_users_columns_and_metrics(project):
    scores = [5, 7, 1, 9, None, 3, 0, 8]
    rows = [{"prompt": f"the {n}", "score": x, "notes": "n" * 900} for n, x in enumerate(scores)]
    kit.write_lines(project / "all.jsonl", rows)
    kit.write_lines(project / "few.jsonl", rows[:2])
    (project / "own.py").write_text(
        "def given(responses, score, log_metric):\n"
        "    log_metric('<i>fuss', 2)\n"
        "    score = score if any(score) else [0] * len(score)\n"
        "    return [x and x + n % 2 for n, x in enumerate(score)]"
    )
    data = "data.eval=all.jsonl", "data.eval_sets.few=few.jsonl", "eval.samples_per_prompt=2"
    run = train(*data, "rewards.0.path=own.py:given", "train.log_samples=3", "train.steps=1")
    found = [(x.eval_set, x.row, x.reward) for x in Journal(run).worst_samples()[1]]
    assert found == [(None, 6, 0), (None, 2, 1), (None, 5, 3), ("few", 0, 5), ("few", 1, 7)]
    assert [x.row for x in Journal(run).first_and_last_samples()[1]] == [0, 2, 5]
    page = (run / "report.html").read_text()
    assert "few, row 1" in page and "<dt>notes</dt>" in page and "n" * 501 not in page
    own = page[page.index('<h2 id="own">') : page.index('<h2 id="worst">')]
    assert re.findall("<figcaption>(.*?)</figcaption>", own) == ["given/&lt;i&gt;fuss"]
    assert all(f"{x}/given/&lt;i&gt;fuss<" in own for x in ("reward", "eval", "eval/few"))


@pytest.mark.parametrize(
    "stored",
    [
        "config/format_1/run",
        "config/format_1/sweep",
        "config/format_1/pipeline",
        "commands/format_1/run",
        "sweeps/format_1/sweep",
    ],
)
def test_folders_of_earlier_formats_give_a_report(project, stored):
    folder = kit.FORMAT_1.parents[1] / stored
    kit.command("report", folder, kit.FORMAT_1 / "run", "--out", "old.html")
    page = (project / "old.html").read_text()
    assert "<figcaption>" in page and ("001</td>" in page) == ("sweep" in stored)


def test_a_live_run_with_a_torn_line_and_ten_thousand_steps(project):
    run = train()
    line = kit.json_lines(run / "metrics.jsonl")[-1]
    steps = [line | {"step": step, "loss": 1 / step} for step in range(1, 10_001)]
    kit.write_lines(run / "metrics.jsonl", steps)
    shutil.rmtree(run / "adapter")
    for name in ("metrics.jsonl", "eval_samples.jsonl"):
        with (run / name).open("a") as file:
            file.write('{"step": 10001, "lo')
    kit.command("report", run)
    page = (run / "report.html").read_bytes()
    assert b"10000 of 3" in page and b"after: step 3" in page and len(page) < 15e6


def test_a_run_that_failed_has_its_report_without_the_rewards_secrets(project):
    reward = "{type: http, url: 'http://me:hunter2@127.0.0.1:9/score?key=hunter2', retries: 0}"
    (project / "keyed.py").write_text("def one(responses, **_): return [1] * len(responses)")
    keyed = "{type: function, path: 'keyed.py:one', args: {url: null, api_key: hunter2}}"
    with pytest.raises(ray_rlhf.RewardError):
        train(f"rewards=[{reward}, {keyed}]")
    page = (project / "runs/tiny/report.html").read_text()
    assert "http://127.0.0.1:9/score" in page and "hunter2" not in page
    assert "The run failed at" in page


def test_a_report_that_cannot_be_written_fails_no_run(project, capsys):
    (project / "runs/offline/.report.html.partial").mkdir(parents=True)
    assert (ray_rlhf.train("offline.yaml") / "adapter").is_dir()
    assert "The report could not be written" in capsys.readouterr().out


def test_a_run_in_s3(project, s3):
    run = ray_rlhf.train("offline.yaml", [f"output_dir={s3}/run"])
    assert "report.html" in kit.stored(run)
    kit.command("report", run, "--out", "here.html")
    assert "3 of 3" in (project / "here.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent", "no run, pipeline or sweep"),
        (".", "no run"),
        (". --out mine.py", "an .html file"),
    ],
)
def test_bad_input(project, arguments, message):
    assert message in kit.command("report", *arguments.split(), status=2).stderr
