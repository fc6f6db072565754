"""Secrets, from `${env:NAME}` or written out."""

import json
import random
import re
import shutil
import string
from pathlib import Path

import huggingface_hub
import pytest

import ray_rlhf
from ray_rlhf.cluster.credentials import driver_secrets
from ray_rlhf.redaction import sealed, without_secrets
from ray_rlhf.runs.record import changes, recorded_settings
from tests import kit

KEYED = """
import os
def vowels(responses, database, options):
    assert os.environ["EXPECTED"] in database and os.environ["EXPECTED"] == options["pwd"]
    if os.environ.get("FAIL"):
        raise ConnectionError(f"cannot reach {database} with {options}")
    return [sum(map(text.count, "aeiou")) for text in responses]
"""
TELLING = """
class Telling:
    def __init__(self, **args):
        (self.value,) = args.values()

    def reset(self):
        pass

    def step(self, text):
        return f"It is {self.value}.", len(text), True
"""


def train(secret, *overrides, status=0):
    args = f"{{database: 'postgresql+psycopg://me:{secret}@host/db', options: {{pwd: '{secret}'}}}}"
    reward = f"rewards.0={{type: function, path: 'keyed.py:vowels', args: {args}}}"
    done = kit.command(
        "train", "tiny.yaml", "cluster.inline=true", reward, *overrides, status=status
    )
    return done.stdout + done.stderr


def holding(secret):
    files = (path for path in Path("runs").rglob("*") if path.is_file())
    return [path for path in files if secret.encode() in path.read_bytes()]


@pytest.mark.parametrize("written", [False, True])
def test_a_secret_is_in_no_message_or_shared_file(project, monkeypatch, written):
    Path("keyed.py").write_text(KEYED)
    printed = ""
    for steps, secret in (1, "first-s3cret"), (2, "second-s3cret"):
        monkeypatch.setenv("EXPECTED", secret)
        forced = ["train.resume=force"] if written else []
        printed += train(secret if written else "${env:EXPECTED}", f"train.steps={steps}", *forced)
    monkeypatch.setenv("FAIL", "1")
    printed += train(secret if written else "${env:EXPECTED}", status=1)

    assert "checkpoint of step 1" in printed and "cannot reach" in printed
    assert ("options.pwd has changed" in printed) == written
    assert "s3cret" not in printed and Path("runs/tiny/report.html").exists()
    assert {path.name for path in holding("s3cret")} == ({"config.yaml"} if written else set())
    assert all(path.stat().st_mode & 0o077 == 0 for path in holding("s3cret"))


@pytest.mark.parametrize("stored", ["a run", "a stage", "a run without hashes"])
def test_a_setting_that_only_looks_secret_counts_as_changed(project, stored):
    Path("count.py").write_text(
        "def count(responses, target_token): return [r.count(target_token) for r in responses]"
    )
    if stored == "a stage":
        Path("tiny.yaml").write_text(Path("tiny.yaml").read_text() + "stages: {only: {}}")

    def printed(target, status=0):
        given = ["rewards.0.path=count.py:count", f"rewards.0.args.target_token={target}"]
        return kit.command(
            "train", "tiny.yaml", "cluster.inline=true", "train.steps=1", *given, status=status
        ).output

    printed("cat")
    if stored == "a run without hashes":
        shutil.rmtree("runs/tiny/checkpoints")
        origin = Path("runs/tiny/origin.json")
        inputs = json.loads(re.sub(r" scrypt:\w+", "", origin.read_text()))["inputs"]
        origin.write_text(json.dumps({"settings": inputs, "reward_code": None}))
    assert "finished already" in printed("cat")
    assert "target_token has changed" in printed("dog", status=2)


@pytest.mark.parametrize(
    ("name", "form"),
    [("env.args.target_token", "{}"), ("rewards.0.args.db", "postgres://me:{}@host/db")],
)
def test_a_stored_value_is_compared_in_whichever_form_it_was_stored(name, form):
    cat, dog = form.format("cat"), form.format("dog")
    assert "cat" not in sealed(name, cat)
    for stored in cat, sealed(name, cat):
        assert changes({name: stored}, {name: sealed(name, cat)}, kit.settings()) == []
        (change,) = changes({name: stored}, {name: sealed(name, dog)}, kit.settings())
        assert change.text == f"{name} has changed"


def test_a_rewards_url_counts_with_all_of_its_query():
    first, second = (
        kit.settings(rewards=[{"type": "http", "url": f"http://127.0.0.1/?answer_key={column}"}])
        for column in ("short", "long")
    )
    assert not changes(recorded_settings(first), recorded_settings(first), first)
    assert changes(recorded_settings(first), recorded_settings(second), second)


@pytest.mark.parametrize(
    ("args", "shown"),
    [
        ("{answer_key: answer}", "It is answer."),
        ("{service_key: sk-third-s3cret}", "It is (hidden)."),
        ("{password: swordfish}", "It is (hidden)."),
        ("{any: '${env:EXPECTED}'}", "It is ${env:EXPECTED}."),
    ],
)
def test_a_logged_episode_holds_no_secret_and_keeps_plain_text(project, monkeypatch, args, shown):
    monkeypatch.setenv("EXPECTED", "fourth-s3cret")
    Path("telling.py").write_text(TELLING)
    given = ["env.path=telling.py:Telling", f"env.args={args}", "env.max_turns=1", "rewards=[]"]
    run = ray_rlhf.train("tiny.yaml", ["cluster.inline=true", "train.steps=1", *given])
    logged = kit.json_lines(run / "samples.jsonl")[0]
    assert logged["messages"][-1]["content"] == shown
    assert bool(logged["response_ids"]) == ("answer" in shown)
    assert {path.name for path in holding("s3cret") + holding("swordfish")} <= {"config.yaml"}


def test_a_variable_that_is_unset_is_refused_before_training(project):
    Path("keyed.py").write_text(KEYED)
    assert "needs the environment variable NOT_SET" in train("${env:NOT_SET}", status=2)
    assert not Path("runs").exists()


def test_workers_get_the_variables_and_the_hubs_login(project, monkeypatch):
    Path("token").write_text("hf_stored")
    monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(project / "token"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    for name in ("NAMED", "OTHER"):
        monkeypatch.setenv(name, "value")
    passed = driver_secrets(ray_rlhf.load_config("tiny.yaml", ["tracking.name='${env:NAMED}'"]))
    assert (
        passed.items() >= {"HF_TOKEN": "hf_stored", "HF_HUB_OFFLINE": "1", "NAMED": "value"}.items()
    )
    assert "OTHER" not in passed


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("rewards.0.url", "https://host/score?model=a&key={}"),
        ("rewards.0.url", "https://me:{}@host/score"),
        ("rewards.0.headers.Cookie", "id={}"),
        ("rewards.0.args.db", "host=here password={} port=1"),
        ("rewards.0.args.accessToken", "{}"),
        ("env.args.headers.Cookie", "{}"),
        ("env.tools.0.mcp", "server --api-key {} --quiet"),
    ],
)
def test_the_common_forms_are_recognised(seed, name, form):
    secret = "".join(random.Random(seed).choices(string.ascii_letters + "0123456789-_.%", k=12))
    assert without_secrets(name, form.format(secret)) in ("(hidden)", form.format("(hidden)"))


@pytest.mark.parametrize("name", ["keyword", "tokenizer", "max_tokens", "author", "signal"])
def test_an_ordinary_argument_is_no_secret(name):
    assert without_secrets(f"rewards.0.args.{name}", "positive") == "positive"
