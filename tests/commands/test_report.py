import html
import os
import re
import shutil
import subprocess

import pytest

import ray_rlhf
from tests import kit

HOSTILE = "</script><img src=x onerror=\"console.error('ran')\"><b>&amp; {{ 7 * 7 }} <!--"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["unshare", "--net", "--map-root-user"]
FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking"
FLAGS += " disable-component-update disable-sync enable-logging=stderr dump-dom"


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
        kit.write_lines(project / name, [{"prompt": prompt, "answer": f"4{HOSTILE}"}])
    runs = train("output_dir=<b>one"), train("output_dir=two", "lora.rank=2")
    sweep = {"base": "offline.yaml", "trials": 2, "space": {"lora.rank": {"choice": [1, 2]}}}
    kit.command("report", *runs, ray_rlhf.sweep(sweep))
    shown, console = in_a_browser(project / "report.html", tmp_path / "profile")

    assert console == []
    figures = re.findall(r"<figcaption>(.*?)</figcaption>(.*?)</figure>", shown, re.DOTALL)
    assert all('class="trace scatter' in drawn for _, drawn in figures)
    costs = "lora.rank", "lora.alpha", "model.num_layers_unfrozen", "seconds of training"
    wanted = {"Reward", "Reward against KL", "Response length", "Losses", "Seconds by phase"}
    wanted |= {"Gradient norm, before clipping", "Clip fraction", "Throughput, in tokens a second"}
    wanted |= {"Truncation: the share of responses cut off", "Share of groups with equal rewards"}
    assert {title for title, _ in figures} >= wanted | {f"eval/loss against {x}" for x in costs}
    reward = dict(figures)["Reward"]
    assert reward.count('class="trace scatter') == 4 and ">&lt;b&gt;one: eval/reward<" in reward
    texts = set(map(html.unescape, re.findall(r'<td class="text">([^<]*)</td>', shown)))
    assert {HOSTILE, f"4{HOSTILE}"} <= texts and "<small>vowels " in shown
    assert '<td colspan="1">16</td><td colspan="1">2</td>' in shown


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
