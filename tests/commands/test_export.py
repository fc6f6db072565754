import base64
import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
import transformers as hf
import yaml
from safetensors.torch import load_file

import ray_rlhf
from ray_rlhf.driver import stored_steps as steps
from ray_rlhf.models.loading.saving import save_result
from ray_rlhf.training.state import State
from tests import kit, tiny

IDS = [5, 320, 6, 321, 7]
FRESH = f"""
import sys, peft, torch, transformers as hf
from safetensors.torch import save_file
logits = {{}}
for folder in sys.argv[1:]:
    kind = peft.AutoPeftModelForCausalLM if folder.endswith("adapter") else hf.AutoModelForCausalLM
    logits[folder] = kind.from_pretrained(folder).eval()(torch.tensor([{IDS}])).logits[0]
assert "ray_rlhf" not in sys.modules
save_file(logits, "logits.safetensors")
"""


def test_after_sft_and_ppo_with_added_tokens_a_fresh_process_gives_the_trained_logits(
    project, monkeypatch
):
    trained = []

    def watched(model, *where):
        trained.append(model.model(torch.tensor([IDS])).logits[0].detach())
        save_result(model, *where)

    monkeypatch.setattr("ray_rlhf.training.rank.save_result", watched)
    (project / "chat.jinja").write_text(tiny.CHAT_ML)
    expected = {}
    for name, architecture in (("tied", "gpt2"), ("untied", "llama")):
        base = f"model.name={tiny.language_model(project / name, architecture)}"
        sft = [base, "model.chat_template=chat.jinja", f"output_dir={name}-sft"]
        ppo = [base, "algorithm.name=ppo", f"model.adapter={name}-sft", f"output_dir={name}-ppo"]
        for config, overrides in (("offline.yaml", sft), ("tiny.yaml", ppo)):
            run = ray_rlhf.train(
                config, [*overrides, "cluster.inline=true", "train.keep_best=null"]
            )
            kit.command("export", run, f"{run}-out")
            expected |= dict.fromkeys((f"{run}/adapter", f"{run}-out"), trained[-1])
    subprocess.run([sys.executable, "-c", FRESH, *expected], check=True)
    torch.testing.assert_close(load_file("logits.safetensors"), expected, atol=1e-4, rtol=0)
    assert trained[0].shape[1] == 322 and not torch.allclose(trained[0], trained[1], atol=0.01)
    assert not torch.allclose(trained[0][:, 320], trained[0][:, 321], atol=0.01)

    tokenizer = hf.AutoTokenizer.from_pretrained("tied-ppo-out")
    assert (tokenizer.chat_template, tokenizer.eos_token) == (tiny.CHAT_ML, "<|im_end|>")
    assert (
        tokenizer.eos_token_id in hf.GenerationConfig.from_pretrained("tied-ppo-out").eos_token_id
    )


@pytest.mark.parametrize("lora", ["lora.rank=4", "lora=null"])
def test_a_seq2seq_export_has_the_runs_held_out_loss(project, t5, lora):
    run = ray_rlhf.train("offline.yaml", [f"model.name={t5}", lora])
    kit.command("export", run, "out")
    encode = hf.AutoTokenizer.from_pretrained("out").encode
    samples = [kit.sample(encode(row["prompt"]), encode(row["response"])) for row in kit.EVAL_ROWS]
    expected = kit.json_lines(run / "metrics.jsonl")[-1]["eval/loss"]
    kit.assert_close(-kit.plain_logprobs(tiny.plain("out"), samples).mean(), expected)


def test_flan_t5s_own_head_survives_added_tokens(project):
    def untie(model):
        model.lm_head.weight = torch.nn.Parameter(0.1 * torch.randn_like(model.lm_head.weight))

    base = tiny.language_model(project / "flan", "t5", untie)
    (project / "chat.jinja").write_text(tiny.CHAT_ML)
    run = ray_rlhf.train("offline.yaml", [f"model.name={base}", "model.chat_template=chat.jinja"])
    expected = kit.json_lines(run / "metrics.jsonl")[-1]["eval/loss"]
    found = json.loads(kit.command("eval", run, "--json").stdout)["eval/loss"]
    assert found == pytest.approx(expected, abs=1e-4)
    kit.command("export", run, "out")
    before, after = tiny.plain(base), tiny.plain("out")
    assert not torch.equal(before.lm_head.weight, before.shared.weight)
    assert torch.equal(after.lm_head.weight[:320], before.lm_head.weight)
    assert torch.equal(after.encoder.embed_tokens.weight, after.decoder.embed_tokens.weight)


def test_export_replaces_only_an_untouched_export(project):
    run, out = ray_rlhf.train("offline.yaml"), project / "out"
    assert "choose a new or an empty folder" in kit.command("export", run, run, status=2).stderr
    kit.command("export", run, out)
    kit.command("export", run, out, "--dtype=bfloat16")
    assert {one.dtype for one in load_file(out / "model.safetensors").values()} == {torch.bfloat16}
    readme = (out / "README.md").read_text()
    assert "trained with sft" in readme and str(project.parent.parent) not in readme
    for name in ("notes.txt", "README.md"):
        (out / name).write_text("mine")
        before = {path: path.read_bytes() for path in out.iterdir()}
        assert f"holds {name}" in kit.command("export", run, out, status=2).stderr
        assert {path: path.read_bytes() for path in out.iterdir()} == before


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's interface as an upload of small files needs."""

    def do_GET(self):
        answer = {"id": "me/model", "private": self.server.private}
        if "/tree/" in self.path:
            answer = [{"type": "file", "path": n, "size": 1, "oid": ""} for n in self.server.files]
        self.reply(200, answer)

    def do_POST(self):
        body, answer = self.rfile.read(int(self.headers["Content-Length"])), {}
        url, status = f"{self.server.url}/me/model", 200
        if self.path == "/api/repos/create":
            self.server.created, answer = json.loads(body), {"url": url}
            status = 409 if self.server.files else 200
        elif self.path == "/api/models/me/model/preupload/main":
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [file | plain for file in json.loads(body)["files"]]}
        elif self.path == "/api/models/me/model/commit/main":
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    file = line["value"]
                    self.server.files[file["path"]] = base64.b64decode(file["content"])
                elif line["key"] == "deletedFile":
                    del self.server.files[line["value"]["path"]]
            answer = {"commitUrl": f"{url}/commit/{'0' * 40}", "commitOid": "0" * 40}
        self.reply(status, answer)

    def reply(self, status, answer):
        self.send_response(status if self.headers["Authorization"] == "Bearer good" else 401)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        server.private = True
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_push_uploads_the_export_and_keeps_it_if_the_hub_refuses(project, hub, monkeypatch):
    run = ray_rlhf.train("offline.yaml")
    monkeypatch.setenv("HF_TOKEN", "bad")
    assert "401" in kit.command("export", run, "out", "--push=me/model", status=1).stderr
    assert (project / "out/model.safetensors").exists() and not hub.files

    monkeypatch.setenv("HF_TOKEN", "good")
    assert f"{hub.url}/me/model" in kit.command("export", run, "out", "--push=me/model").stdout
    assert hub.files == {path.name: path.read_bytes() for path in project.glob("out/[!.]*")}
    assert hub.created.get("private") or hub.created["visibility"] == "private"


def test_a_push_publishes_only_if_allowed_and_deletes_the_earlier_model(project, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "good")
    shards = "model-00001-of-00002.safetensors", "model.safetensors.index.json"
    others = "pytorch_model.bin", "adapter_config.json", "chat_template.jinja"
    kept = dict.fromkeys(["LICENSE", "model_v1/model.safetensors", "model-q4.gguf"], b"theirs")
    earlier = kept | dict.fromkeys([*shards, *others], b"old")
    hub.private, hub.files = False, dict(earlier)
    push = "export", ray_rlhf.train("offline.yaml", ["train.steps=1"]), "out", "--push=me/model"
    assert "me/model is public; add --allow-public" in kit.command(*push, status=2).stderr
    assert hub.files == earlier
    kit.command(*push, "--allow-public")
    assert hub.files == kept | {path.name: path.read_bytes() for path in project.glob("out/[!.]*")}


def test_a_checkpoint_that_the_run_deletes_meanwhile_is_exported_or_refused(project, monkeypatch):
    def deleting_first(function, step):
        def call(*arguments):
            shutil.rmtree(run / f"checkpoints/step-{step:06d}")
            return function(*arguments)

        return call

    run = ray_rlhf.train(
        "offline.yaml",
        ["train.checkpoint_every=1", "train.keep_checkpoints=3", "train.keep_best=null"],
    )
    expected = (ray_rlhf.export(run, "before", step=1) / "model.safetensors").read_bytes()
    monkeypatch.setattr(State, "of", deleting_first(State.of, 1))
    assert (ray_rlhf.export(run, "out", step=1) / "model.safetensors").read_bytes() == expected
    monkeypatch.setattr(steps, "_write_checkpoint", deleting_first(steps._write_checkpoint, 2))
    assert "replaced its step '2'" in kit.command("export", run, "out", "--step=2", status=2).stderr


@pytest.mark.parametrize("name", ["model", "base", "best"])
def test_a_project_with_a_config_yaml_and_a_model_is_no_run(project, gpt2, name):
    shutil.copytree(gpt2, name)
    settings = yaml.safe_load((project / "offline.yaml").read_text())
    settings["model"]["name"] = str(project / name)
    (project / "config.yaml").write_text(yaml.safe_dump(settings))
    run = ray_rlhf.train("config.yaml", ["train.steps=1"])
    assert (ray_rlhf.export(run, "out") / "model.safetensors").exists()
    assert len(ray_rlhf.generate(project / name, ["the"])) == 1


def test_export_loads_no_trainer_and_no_tracker(project):
    run = ray_rlhf.train("offline.yaml", ["train.steps=1"])
    loaded = kit.imported("export", run, "out", check=True)
    assert "torch.nn" in loaded and not loaded & {"deepspeed", "mlflow"}
