"""The part of vLLM's HTTP API that we call, computed with plain transformers and PEFT."""

import shlex
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import torch

from tests import services, tiny

_computing = threading.Lock()  # while it builds a model, transformers patches torch globally


class StandIn:
    def __init__(self, name, port):
        self.name, self.url = name, f"http://127.0.0.1:{port}"
        program = [sys.executable, str(Path(__file__).with_name("vllm_command.py")), str(port)]
        self.joined = ["rollout.engine=vllm", f"rollout.vllm.urls=['{self.url}']"]
        self.started = ["rollout.engine=vllm", f"rollout.vllm.command={shlex.join(program)}"]
        self.base, self.adapters, self.calls, self.starts = tiny.plain(name), {}, [], []
        self.tokenizer = tiny.chat_tokenizer()
        self.processed, self.ignores_adapters, self.max_model_len = True, False, 4096
        self.before = lambda path, body: None

    def answer(self, path, body):
        self.before(path, body)
        with _computing:
            self.calls.append((path, body))
            if path == "/started":
                self.starts.append(body)
                self.adapters.clear()
            if path == "/v1/models":
                card = {"id": "base", "root": self.name, "max_model_len": self.max_model_len}
                return 200, {"data": [card]}
            if path == "/v1/load_lora_adapter":
                folder = None if self.ignores_adapters else body["lora_path"]
                self.adapters[body["lora_name"]] = tiny.plain(self.name, folder)
            if path == "/v1/unload_lora_adapter":
                self.adapters.pop(body["lora_name"], None)
            if path == "/v1/completions":
                variables = self.starts[-1]["environment"] if self.starts else {}
                if len(body.get("stop", ())) > int(variables.get("VLLM_MAX_STOP_STRINGS", 4)):
                    return services.error(400, 400, "too many stop strings")
                model = (self.adapters | {"base": self.base}).get(body["model"])
                return (200, {"choices": [self._complete(model, body)]}) if model else (404, {})
            return 200, {}

    @torch.no_grad()
    def _complete(self, model, body):
        ids, logprobs, generator = [], [], torch.Generator().manual_seed(body.get("seed", 0))
        while len(ids) < body["max_tokens"]:
            raw = model(input_ids=torch.tensor([body["prompt"] + ids])).logits[0, -1]
            logits = raw / (body["temperature"] or 1)
            if body["top_k"]:
                logits[logits < logits.topk(body["top_k"]).values[-1]] = -torch.inf
            drawn = torch.multinomial(logits.softmax(0), 1, generator=generator)
            ids.append(int(drawn if body["temperature"] else logits.argmax()))
            logprobs.append((logits if self.processed else raw).log_softmax(0)[ids[-1]].item())
            stopped = any(text in self.tokenizer.decode(ids) for text in body.get("stop", ()))
            if stopped or ids[-1] in body.get("stop_token_ids", ()):
                break
        return {"token_ids": ids, "logprobs": {"token_logprobs": logprobs}}


@contextmanager
def serving(name):
    with services.serving() as server:
        stand_in = StandIn(name, server.server_port)
        server.answer = lambda asked: stand_in.answer(asked.path, asked.json)
        yield stand_in
