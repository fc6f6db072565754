"""`rollout.engine: vllm`, against a stand-in. benchmarks/vllm_engine.py has the real server."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import closing
from itertools import repeat
from pathlib import Path

import psutil
import pytest
import torch

import ray_rlhf
from ray_rlhf import InputError, RunError
from ray_rlhf.config.to_specs import sampler_spec
from ray_rlhf.core.records import Prompt, Request, Sample, Weights
from ray_rlhf.rollout.protocol import in_chunks
from ray_rlhf.rollout.vllm import client, launch
from ray_rlhf.rollout.vllm.started import _WITH_WATCHDOG
from tests import kit, tiny
from tests.cluster.rig import ROOT, until
from tests.rollout.stand_in import serving

SMALL = ["cluster.inline=true", "train.batch_size=8", "rollout.max_new_tokens=4", "data.eval=null"]
FIVE_STOPS = "rollout.stop=[e, qq, zz, xx, a]"


@pytest.fixture
def server(gpt2):
    with serving(gpt2) as stand_in:
        yield stand_in


def train(*overrides, config="tiny.yaml"):
    run = ray_rlhf.train(config, [*SMALL, *overrides])
    return kit.json_lines(run / "metrics.jsonl")


def draw(config, policy, times=1):
    """The samples of the last of so many equal requests."""
    prompts = kit.PROMPT_IDS
    request = Request(prompts, [(n,) for n in range(5)], config.rollout.temperature, 0)
    with closing(kit.sampler(config)) as sampler:
        sampler.load(Weights(1, policy.export_weights()))
        for _ in range(times):
            (finished,) = in_chunks(sampler, request, len(prompts))
        assert all(one.is_meta for one in sampler.adapter.base.model.lm_head.parameters())
    return [Sample(Prompt("", prompts[n]), one) for n, one in finished.responses.items()]


def bodies(server, path):
    return [body for called, body in server.calls if called == path]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until_ended(server):
    until(lambda: not any(is_running(pid) for one in server.starts for pid in one["pids"]))


def test_two_servers_sample_the_start_adapter_with_the_policys(server, gpt2, tmp_path):
    tiny.peft_adapter(tmp_path / "start", gpt2)
    given = [f"model.adapter={tmp_path}/start", "rollout.temperature=0.7", FIVE_STOPS]
    with serving(gpt2) as other:
        urls = f"rollout.vllm.urls=['{server.url}/v1', '{other.url}']"
        config = kit.settings(gpt2, *server.joined, urls, *given, "model.num_layers_unfrozen=1")
        kit.disturb(policy := kit.policy(config))
        samples = draw(config, policy, times=2)
    kit.assert_close(kit.sampled_logprobs(samples), policy(kit.tokens(samples)).logprobs)
    assert samples[2].response.ids != samples[3].response.ids  # of one prompt
    assert any(one.response.ended for one in samples)
    assert not any(re.search("[ea]", one.response.text) for one in samples)
    for one in (server, other):
        loads, seeds = bodies(one, "/v1/load_lora_adapter"), bodies(one, "/v1/completions")
        assert len({body["lora_name"] for body in loads}) == 2 and not one.adapters
        assert not any(Path(body["lora_path"]).exists() for body in loads)
        assert len({body["seed"] for body in seeds}) == len(seeds) / 2


def test_the_end_tokens_of_the_generation_config_end_a_response(tmp_path):
    name = tiny.language_model(tmp_path, "gpt2")
    ends = list(range(0, tiny.VOCABULARY, 2))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    with serving(name) as server:
        config = kit.settings(name, *server.joined)
        samples = draw(config, kit.policy(config, learning=False))
    for response in (one.response for one in samples):
        assert response.ended and [n for n in response.ids if n in ends] == response.ids[-1:]


@pytest.mark.parametrize("how", ["started", "joined"])
def test_a_requests_own_limit_replaces_the_runs(tmp_path, how):
    name = tiny.language_model(tmp_path, "gpt2", lambda model: tiny.eager_to_end(model, -30.0))
    with serving(name) as server:
        config = kit.settings(name, *getattr(server, how), "data.max_prompt_tokens=2")
        with closing(kit.sampler(config)) as sampler:
            sampler.load(Weights(1, kit.policy(config).export_weights()))

            def length(asked):
                request = kit.request(sampler, [[5, 6]], max_new_tokens=asked)
                return len(next(in_chunks(sampler, request, 1)).responses[0].ids)

            assert [length(asked) for asked in (3, None, 12, 15)] == [3, 8, 12, 15]
            if how == "joined":
                server.max_model_len = 20
                with pytest.raises(InputError, match="20, and a sample may have 32 tokens"):
                    length(30)
    lines = [" ".join(start["words"]) for start in server.starts]
    lengths = [re.search(r"--max-model-len (\d+)", line)[1] for line in lines]
    assert lengths == (["10", "20"] if how == "started" else [])


def test_a_killed_server_changes_nothing_and_none_is_left(project, server, capsys):
    def kill(path, body):
        if path == "/v1/completions" and len(bodies(server, path)) > 10 and not killed:
            killed.append(os.kill(server.starts[-1]["pids"][0], 9))

    killed, steps = [], train(*server.joined, FIVE_STOPS, "output_dir=joined")
    server.before, server.calls = kill, []
    train(*server.started, FIVE_STOPS)
    kit.assert_same_run(project / "runs/tiny", project / "joined")
    assert len(server.starts) == 2 and "died, and its unfinished" in capsys.readouterr().out
    assert all(one["policy/logprob_gap"] < 1e-5 and "policy/importance" in one for one in steps)
    assert len(bodies(server, "/v1/completions")[-1]["stop"]) == 5
    wait_until_ended(server)

    words, environment = server.starts[0]["words"], server.starts[0]["environment"]
    assert "--host 127.0.0.1" in " ".join(words) and "PYTHONPATH" not in environment
    assert environment["VLLM_HOST_IP"] == "127.0.0.1" and environment["VLLM_NO_USAGE_STATS"] == "1"

    server.calls.clear()  # the run goes on, and is used, without vLLM
    kit.command("generate", "runs/tiny", "the film")
    kit.command("eval", "runs/tiny", "data.eval=eval_prompts.jsonl")
    resumed = train("train.steps=4", FIVE_STOPS)
    assert resumed[0]["policy/importance"] and "policy/importance" not in resumed[3]
    assert not server.calls


def test_a_server_that_keeps_dying_ends_the_run(project, server):
    def kill(path, body):
        if path == "/v1/load_lora_adapter":
            os.kill(server.starts[-1]["pids"][0], 9)

    server.before = kill
    with pytest.raises(RunError, match=r"died more often than cluster.max_restarts \(1\)"):
        train(*server.started, "cluster.max_restarts=1")
    assert len(server.starts) == 2
    wait_until_ended(server)


def test_a_joined_server_that_has_restarted_gets_the_adapter_again(server, gpt2):
    def forget(path, body):
        if path == "/v1/completions" and len(bodies(server, "/v1/load_lora_adapter")) == 1:
            server.adapters.clear()

    server.before, config = forget, kit.settings(gpt2, *server.joined)
    kit.disturb(policy := kit.policy(config))
    samples = draw(config, policy)
    kit.assert_close(kit.sampled_logprobs(samples), policy(kit.tokens(samples)).logprobs)
    assert len(bodies(server, "/v1/load_lora_adapter")) == 2


def test_a_call_that_a_dead_engine_leaves_open_is_given_up(server, monkeypatch):
    def answer(path, body):
        if path != "/health":
            given_up.wait()
        return 503, {}

    given_up, server.answer = threading.Event(), answer
    monkeypatch.setattr(client, "_CHECK_SECONDS", 0.01)
    with pytest.raises(client.ServerDown, match="stopped answering"):
        client.Client(server.url).complete(prompt=[5])
    given_up.set()


@pytest.mark.usefixtures("short_pauses")
def test_a_full_queue_is_waited_for_and_a_lasting_error_is_not(server):
    replies = [(503, {}), None, (500, {}), (200, {"n": 1}), (500, {}), (200, repeat(bytes(2**20)))]
    server.answer = lambda path, _: (200, {}) if path == "/health" else replies.pop(0)
    caller = client.Client(server.url)
    assert caller.post("/v1/completions") == {"n": 1}
    with pytest.raises(client.Refused, match="with 500"):
        caller.post(client.LOAD_ADAPTER)
    with pytest.raises(client.Refused, match="limit of 32,000,000 bytes"):
        caller.post("/v1/completions")


def test_every_documented_server_is_on_loopback_or_has_a_key():
    manual = (ROOT / "docs/vllm.md").read_text().replace("\\\n", "")
    commands = re.findall(r"(?m)^    .*vllm serve.*", manual)
    assert commands
    assert all("--host 127.0.0.1" in line or "VLLM_API_KEY=" in line for line in commands)


def test_the_watchdog_ends_the_server_of_a_killed_owner(server, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    program = [sys.executable, ROOT / "tests/rollout/vllm_command.py", server.url.split(":")[2]]
    line = [
        "/bin/sh",
        "-c",
        _WITH_WATCHDOG,
        scratch,
        *program,
        "--host",
        "127.0.0.1",
        "--port",
        "0",
    ]
    owner = subprocess.Popen(["sleep", "600"], stdout=subprocess.PIPE)
    with owner, subprocess.Popen(line, stdin=owner.stdout, start_new_session=True):
        until(lambda: server.starts)
        owner.kill()
    wait_until_ended(server)
    assert not scratch.exists()


def test_a_long_turn_or_a_slow_call_holds_up_only_its_own_episode(project, server):
    def hold(path, body):  # the first turn of "the film", until two other episodes have ended
        if path == "/v1/completions" and "the film" in server.tokenizer.decode(body["prompt"]):
            until(lambda: len(list(project.glob("*.ended"))) >= 2)

    shutil.copy(ROOT / "tests/envs/user_code.py", project)
    server.before = hold
    given = ["env={path: 'user_code.py:Gate', timeout: 300, max_tokens: 200}", "model.headers={}"]
    given += ["algorithm.name=ppo", "rollout.samples_per_prompt=1", "train.batch_size=4"]
    (step,) = train(*server.joined, *given, "train.steps=1")
    assert step["episode/turns"] == 3 and step["policy/logprob_gap"] < 1e-5


@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        ("tiny.yaml", ["algorithm.kl_coef=0"]),
        ("offline.yaml", ["data.eval=eval_rows.jsonl", "eval.temperature=0.5"]),
    ],
)
def test_an_adapter_that_does_not_arrive_stops_the_run(project, server, config, overrides):
    overrides = [*server.joined, *overrides, "rewards=[{type: function, path: 'mine.py:vowels'}]"]
    train(*overrides, "train.steps=2", "output_dir=arrives", config=config)
    server.ignores_adapters = True
    with pytest.raises(RunError, match="the adapter did not arrive: vLLM's log-probs differ"):
        train(*overrides, config=config)


def test_other_weights_under_the_same_name_stop_the_first_step(project, gpt2):
    other = tiny.language_model(project / "other", "gpt2", initializer_range=0.3)
    with serving(other) as server, pytest.raises(RunError, match="the server has another base"):
        server.before = lambda path, _: setattr(server, "name", [other, gpt2][path == "/v1/models"])
        train(*server.joined)
    assert not (project / "runs/tiny/checkpoints").exists()


def test_top_k_is_renormalised_on_both_sides(project, server):
    (step,) = train(*server.joined, "rollout.top_k=3", "rollout.temperature=0.7", "train.steps=1")
    assert step["policy/logprob_gap"] < 1e-5
    assert {body["top_k"] for body in bodies(server, "/v1/completions")[1:]} == {3}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rollout.vllm.command=no-such-vllm"], "there is no program 'no-such-vllm'"),
        (["lora=null"], "lora: null"),
        (["model.quantization=nf4"], "model.quantization: nf4"),
        (["rollout.temperature=2.5"], "from 0.01 to 2, and rollout.temperature is 2.5"),
        (["lora.rank=513"], "at most 512, and lora.rank"),
        (["model.name={t5}"], "is seq2seq"),
        (["model.chat_template=chat.jinja"], "cannot add tokens to the vocabulary"),
        (["rollout.workers=0"], "workers: 0 samples on the learner's own weights"),
        (["rollout.vllm.tensor_parallel=3"], "cannot divide 4 attention heads"),
        (["rollout.vllm.args=[--host=0.0.0.0]"], "--host cannot be given"),
        (["rollout.vllm.urls=[host]"], "should start with http://"),
    ],
)
def test_what_vllm_cannot_honour_is_refused_by_name(project, server, t5, overrides, message):
    (project / "chat.jinja").write_text(tiny.CHAT_ML)
    with pytest.raises(InputError, match=re.escape(message)):
        train(*server.started, *(one.replace("{t5}", t5) for one in overrides))
    assert not server.calls and not (project / "runs/tiny/config.yaml").exists()


@pytest.mark.parametrize(
    ("changes", "overrides", "message"),
    [
        ({"name": "org/other"}, [], "serves org/other, and model.name is"),
        ({"max_model_len": 8}, [], "set rollout.context_tokens=8"),
        ({"processed": False}, ["rollout.temperature=0.7"], "--logprobs-mode processed_logprobs"),
        ({"processed": False}, ["rollout.top_k=5"], "--logprobs-mode processed_logprobs"),
        ({"answer": lambda *_: (401, {})}, [], "answered /v1/models with 401"),
    ],
)
def test_a_joined_server_is_checked_first(project, server, changes, overrides, message):
    vars(server).update(changes)
    with pytest.raises(InputError, match=re.escape(message)):
        train(*server.joined, *overrides)
    assert not (project / "runs/tiny/config.yaml").exists()


def test_a_server_that_cannot_start_gives_its_first_error(project, server):
    with pytest.raises(
        InputError, match=r"did not start.*\(ValueError: no such option\).*vllm.log"
    ):
        train(*server.started, "rollout.vllm.args=[--unknown]")


def test_on_the_learners_gpus_it_sleeps_and_takes_what_is_free(server, gpt2, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(
        '#!/bin/sh\n[ "$3" = --id=5,7 ] && printf "60000, 80000\\n56000, 80000\\n"\n'
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    shares = ["learner.gpus=0.6", "rollout.gpus=0.3", "rollout.vllm.tensor_parallel=2"]
    config = kit.settings(gpt2, *server.started, *shares, "model.dtype=bfloat16")
    line = " ".join(launch.command_line(sampler_spec(config), kit.served_adapter(config), 1))
    assert "--gpu-memory-utilization 0.6 " in line and "--enable-sleep-mode" in line
    config.model.dtype = "float32"
    with pytest.raises(InputError, match="float32 on a GPU"):
        launch.command_line(sampler_spec(config), kit.served_adapter(config), 1)
