"""Secrets, from `${env:NAME}` or written out."""

import json
import logging
import os
import random
import re
import shutil
import string
from pathlib import Path

import huggingface_hub
import pytest

import ray_rlhf
from ray_rlhf.cluster.credentials import driver_secrets, use_secrets
from ray_rlhf.config.secrets import redacted_settings, sealed, without_secrets
from ray_rlhf.store.record import changes, recorded_settings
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
        return [{"role": "user", "content": f"Find {self.value}."}]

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
    assert logged["messages"][0]["content"] == shown.replace("It is", "Find")
    # The policy never sees a declared secret, so then the ids do not spell it.
    assert bool(logged["response_ids"]) == ("hidden" not in shown)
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


@pytest.mark.parametrize("source", ["a variable", "gcloud's login"])
def test_workers_get_googles_credentials_on_any_node(project, monkeypatch, source):
    name, content = "GOOGLE_APPLICATION_CREDENTIALS", '{"type": "service_account"}'
    monkeypatch.setattr(os, "environ", {"HOME": str(project), "GOOGLE_CLOUD_PROJECT": "mine"})
    file = project / ".config/gcloud/application_default_credentials.json"
    if source == "a variable":
        file, os.environ[name] = project / "key.json", "key.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content)
    passed = driver_secrets(kit.settings())
    os.environ.clear()
    use_secrets(passed)
    assert os.environ == {"GOOGLE_CLOUD_PROJECT": "mine", name: str(file)}
    file.unlink()
    use_secrets(passed)
    assert Path(os.environ[name]).read_text() == content and not file.exists()


def test_secrets_in_commands_and_in_a_urls_path_are_not_shown(caplog):
    servers = [
        {"mcp": "npx -y @acme/files-server /srv/data a1-s3cret -H 'X-Api-Key: hushone'"},
        {"mcp": "serve --password 'hush two'", "env": {"PAT": "b2-s3cret", "KEY": "hushthree"}},
        {"mcp": "https://host/s/c3-s3cret/mcp", "headers": {"Authorization": "Bearer hushfour"}},
    ]
    args = ["--hf-token", "hushfive", "--max-num-seqs", "64", "--ssl-password=hushsix"]
    config = kit.settings(
        env={"tools": servers},
        rollout={"engine": "vllm", "vllm": {"args": args, "command": "env HF_TOKEN=hushten vllm"}},
        rewards=[{"type": "http", "url": "https://host/v1/hooks/d4-s3cret"}],
    )
    shown = redacted_settings(config)
    logging.getLogger("a.library").warning("%s", [servers, args, config.rewards[0].url])
    assert not re.search("hush|s3cret", f"{shown} {caplog.text}") and "(hidden)" in caplog.text
    assert shown["env.tools.0.mcp"].startswith("npx -y @acme/files-server /srv/data (hidden) -H")
    assert shown["rewards.0.url"] == "https://host/v1/hooks/(hidden)"
    assert [shown[f"rollout.vllm.args.{n}"] for n in range(4)] == [args[0], "(hidden)", *args[2:4]]


@pytest.mark.parametrize(
    "text",
    [
        "python3 server.py --root /tmp/tmp8x2k9q --port 8080 --dtype bfloat16",
        "npx -y @modelcontextprotocol/server-filesystem@2025.8.21 ~/Documents",
        "docker run -i --rm -e GITHUB_PERSONAL_ACCESS_TOKEN ghcr.io/github/github-mcp-server",
        "https://host.example/openai/deployments/gpt-4o-mini/v1beta?api-version=2024-10-21",
    ],
)
def test_an_ordinary_command_or_url_is_shown_whole(text):
    assert without_secrets("env.tools.0.mcp", text) == text


@pytest.mark.parametrize("form", ["https://host/api/{}/mcp", "https://host/?k={}", "serve -k {}"])
def test_a_generated_key_needs_nothing_to_announce_it(form):
    rng = random.Random(0)
    for alphabet in string.hexdigits[:16], string.ascii_letters + string.digits + "-_":
        for _ in range(200):
            key = "".join(rng.choices(alphabet, k=rng.randint(20, 64)))
            assert without_secrets("env.tools.0.mcp", form.format(key)) == form.format("(hidden)")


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
