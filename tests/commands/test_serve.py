import json
import re
import shutil
import signal
import socket
import subprocess
import sys

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import ray_rlhf
from ray_rlhf.cli.app import app
from ray_rlhf.commands.served_sources import open_sources
from ray_rlhf.models.loading import base as bases
from ray_rlhf.reporting.terminal import printable
from ray_rlhf.rollout.served.backend import ServedBackend
from ray_rlhf.serving.calls import ModelCall
from tests import kit, tiny
from tests.serving import served

TOKENS = 12
GREEDY = "--temperature=0", f"--max-new-tokens={TOKENS}"
ASKED = kit.chat("what is the sea")
# Runs on one base, and then those that cannot share it.
SHARING = {
    "small": ["lora.rank=2", "model.num_layers_unfrozen=1", "data.system_prompt=be so good"],
    "a/run": ["lora.rank=8", "lora.alpha=3", "lora.targets=mlp", "model.chat_template=own.jinja"],
    "b/run": ["model.adapter=start", "model.num_layers_unfrozen=-1", "train.checkpoint_every=1"],
}
ALONE = {
    "full": (["lora=null"], "lora: null"),
    "tokens": (["model.chat_template=added.jinja"], "embeddings of its own"),
    "guided": (["algorithm.name=ilql"], "Q heads"),
    "nf4": (["model.quantization=nf4"], "model.quantization is nf4"),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    base = tiny.language_model(folder / "base", "gpt2", n_positions=128)
    tiny.chat_tokenizer().save_pretrained(base)
    kit.write_project(folder, base)
    tiny.peft_adapter(folder / "start", base)
    (folder / "own.jinja").write_text(tiny.CHAT.replace("[", "(").replace("]", ")"))
    (folder / "added.jinja").write_text(tiny.CHAT_ML)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, changes in (SHARING | {name: own for name, (own, _) in ALONE.items()}).items():
            quick = "data.eval=null", "train.steps=2", "train.learning_rate=0.01"
            ray_rlhf.train("offline.yaml", [f"output_dir={name}", *quick, *changes])
    return folder


@pytest.fixture
def runs(trained, monkeypatch):
    monkeypatch.chdir(trained)
    return trained


def generated(source, prompt=ASKED, *options):
    text = prompt if isinstance(prompt, str) else json.dumps(prompt)
    printed = kit.command("generate", source, text, *GREEDY, "--json", *options).stdout
    return json.loads(printed)["response"]


def greedy(name, prompt=ASKED):
    return ModelCall(name, prompt, max_tokens=TOKENS, temperature=0)


def chat(*arguments, lines):
    return CliRunner().invoke(app, ["chat", *arguments], input=lines, catch_exceptions=False)


def test_runs_on_one_base_each_give_what_generate_gives(runs):
    given = ["base", *SHARING, "b/run@1"]
    backend = served.load(*given, "./small/")
    assert backend.names == ["base", "small", "a/run", "b/run", "run@1"]
    expected = [generated(source, ASKED, "--set=model.dtype=float32") for source in given]
    assert served.texts(backend, *map(greedy, backend.names)) == expected
    assert len(set(expected)) == len(given)


@pytest.mark.parametrize("name", ALONE)
def test_a_run_that_cannot_share_is_served_alone_and_refused_beside_another(
    runs, name, monkeypatch
):
    assert served.texts(served.load(name), greedy(name)) == [generated(name)]
    monkeypatch.setattr(bases, "load_frozen", lambda *_: pytest.fail("weights were loaded"))
    error = kit.command("serve", "small", name, "--port=0", status=2).stderr
    assert f"{name} cannot share a base" in error and ALONE[name][1] in error


def test_another_base_and_weights_that_are_not_finite_are_refused(runs, gpt2, tmp_path):
    assert "its model.name is" in kit.command("serve", "small", gpt2, "--port=0", status=2).stderr
    broken = shutil.copytree("small", tmp_path / "broken")
    file = broken / "adapter/adapter_model.safetensors"
    save_file({key: tensor * torch.nan for key, tensor in load_file(file).items()}, file)
    error = kit.command("serve", "small", broken, "--port=0", status=2).stderr
    assert "broken has weights that are not finite" in error


@pytest.mark.parametrize("architecture", ["bloom", "t5", "phi3"])
def test_padded_and_longrope_models_give_what_generate_gives(project, architecture):
    options = {}
    if architecture == "phi3":  # its frequencies change in the middle of the response
        factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
        options = {"original_max_position_embeddings": 8, "max_position_embeddings": 64}
        options["rope_parameters"] = {"rope_type": "longrope"} | factors
    base = tiny.language_model(project / "base", architecture, **options)
    ray_rlhf.train("offline.yaml", [f"model.name={base}", "output_dir=run", "data.eval=null"])
    names, prompt = ["run", "base"], "the film was"
    expected = [generated(name, prompt, "--set=model.dtype=float32") for name in names]
    assert served.texts(served.load(*names), *(greedy(n, prompt) for n in names)) == expected
    assert expected[0] != expected[1]


def test_a_sweep_serves_the_trials_that_have_a_result(project):
    space = {"lora.rank": {"choice": [2, 4, 8]}}
    ray_rlhf.sweep(
        {"base": "offline.yaml", "search": "grid", "space": space, "output_dir": "swept"}
    )
    shutil.rmtree("swept/trials/002/adapter")
    backend = served.load("swept")
    assert backend.names == ["001", "003"]
    expected = [generated(f"swept/trials/{name}", "the sea") for name in backend.names]
    assert served.texts(backend, greedy("001", "the sea"), greedy("003", "the sea")) == expected
    assert "is a sweep" in chat("swept", lines="").stderr
    with open_sources(["swept/trials/001@best"], []) as sources:
        assert list(sources) == ["001@best"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("small --host=0.0.0.0", "needs --api-key or RAY_RLHF_API_KEY"),
        ("small --host=", "needs --api-key"),
        ("small --api-key=", "not empty"),
        ("small base --name=gpt-4o", "--name is for one model"),
        ("offline.yaml", "is a config"),
        ("a/typo", "there is no run at"),
    ],
)
def test_a_mistake_is_refused_before_listening(runs, arguments, message, monkeypatch):
    monkeypatch.delenv("RAY_RLHF_API_KEY", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    assert message in kit.command("serve", *arguments.split(), status=2).stderr


def test_a_taken_port_is_refused_before_any_weights_load(runs, monkeypatch):
    monkeypatch.setattr(bases, "load_frozen", lambda *_: pytest.fail("weights were loaded"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "cannot listen" in kit.command("serve", "small", f"--port={port}", status=2).stderr


def test_a_model_is_served_under_the_name_that_an_agent_asks_for(runs, monkeypatch):
    expected, step, texts = generated("small"), ServedBackend.step, []

    def answer_once(backend):
        monkeypatch.setattr(ServedBackend, "step", step)
        texts.extend(served.texts(backend, greedy("gpt-4o")))
        raise KeyboardInterrupt

    monkeypatch.setattr(ServedBackend, "step", answer_once)
    assert "Models: gpt-4o\n" in kit.command("serve", "small", "--name=gpt-4o", "--port=0").stdout
    assert texts == [expected]


def test_the_command_answers_the_official_client_and_ends_on_sigterm(runs, monkeypatch):
    monkeypatch.setenv("RAY_RLHF_API_KEY", "from-the-variable")
    line = [sys.executable, "-m", "ray_rlhf", "serve", "small", "base", "--port=0"]
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            expected = generated("small")
            (url,) = re.findall(r"http://127\.0\.0\.1:\d+/v1", server.stdout.readline())
            assert server.stdout.readline() == "Models: small, base\n"
            with openai.OpenAI(base_url=url, api_key="from-the-variable") as client:
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(api_key="wrong").models.list()
                chunks = client.chat.completions.create(
                    model="small", messages=ASKED, temperature=0, max_tokens=TOKENS, stream=True
                )
                assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
        finally:
            server.send_signal(signal.SIGTERM)
        assert server.communicate() == ("", "")
    assert server.returncode == 0


def test_chat_keeps_its_history_and_survives_an_overlong_turn(runs):
    first = generated("small", kit.chat("the sea"))
    second = generated("small", kit.chat("the sea", first, "and so"))
    lines = f"the sea\n\n{'7 ' * 200}\nand so\n/clear\nthe sea"
    result = chat("small", *GREEDY, lines=lines)
    assert result.exit_code == 0
    assert result.stdout == printable(f"{first}\n{second}\n{first}\n")
    assert "maximum context length is 128" in result.stderr and "Enter /clear" in result.stderr


def test_chat_continues_lines_without_a_template_and_escapes_control_codes(project):
    def always_escape(model):
        model.lm_head.bias[tiny.tokenizer().encode("\x1b")[0]] += 100

    base = tiny.language_model(project / "base", "gptj", always_escape)
    result = chat(base, "--max-new-tokens=2", "--set=model.headers=null", lines=b"a \xff\nb\n")
    assert result.stdout == "\\x1b\\x1b\n" * 2
    assert "no chat template" in result.stderr
