"""Secrets, from `${env:NAME}` or written out."""

import random
import string
from pathlib import Path

import huggingface_hub
import pytest

import ray_rlhf
from ray_rlhf.cluster.credentials import driver_secrets
from ray_rlhf.redaction import without_secrets
from tests import kit

KEYED = """
import os
def vowels(responses, database, options):
    assert os.environ["EXPECTED"] in database and os.environ["EXPECTED"] == options["pwd"]
    if os.environ.get("FAIL"):
        raise ConnectionError(f"cannot reach {database} with {options}")
    return [sum(map(text.count, "aeiou")) for text in responses]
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
def test_a_secret_is_in_no_message_or_shared_file_and_may_change(project, monkeypatch, written):
    Path("keyed.py").write_text(KEYED)
    printed = ""
    for steps, secret in (1, "first-s3cret"), (2, "second-s3cret"):
        monkeypatch.setenv("EXPECTED", secret)
        printed += train(secret if written else "${env:EXPECTED}", f"train.steps={steps}")
    monkeypatch.setenv("FAIL", "1")
    printed += train(secret if written else "${env:EXPECTED}", status=1)

    assert "checkpoint of step 1" in printed and "cannot reach" in printed
    assert "s3cret" not in printed and Path("runs/tiny/report.html").exists()
    assert {path.name for path in holding("s3cret")} == ({"config.yaml"} if written else set())
    assert all(path.stat().st_mode & 0o077 == 0 for path in holding("s3cret"))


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
