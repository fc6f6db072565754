"""The part of vLLM's HTTP API that we call, computed with plain transformers and PEFT."""

import base64
import io
import shlex
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import PIL.Image
import torch

from tests import plain_images, services, tiny, tiny_vision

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
        self.processor = None  # it takes images once a test sets this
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
            if path == "/inference/v1/generate":
                return self._generate(body)
            return 200, {}

    def _generate(self, body):
        """Like vLLM, it replaces each marker with the tokens that its own processor gives."""
        if not self.processor:
            return services.error(403, 403, "Scale-out endpoints are disabled.")
        files = (base64.b64decode(part["url"].partition(",")[2]) for part in body["content_parts"])
        pictures = [PIL.Image.open(io.BytesIO(file)).convert("RGB") for file in files]
        marker, prompt, left = plain_images.marker(self.processor), [], pictures[:]
        for token in body["token_ids"]:
            if left and token == self.processor.tokenizer.convert_tokens_to_ids(marker):
                own = tiny_vision.plain_inputs(self.processor, marker, [left.pop(0)])
                prompt += own["input_ids"][0].tolist()
            else:
                prompt.append(token)
        options = body["sampling_params"] | {"prompt": prompt}
        choice = self._complete(self.adapters[body["model"]], options, pictures)
        content = [{"logprob": value} for value in choice["logprobs"]["token_logprobs"]]
        choices = [choice | {"logprobs": {"content": content}}]
        return 200, {"choices": choices, "prompt_token_ids": prompt}

    @torch.no_grad()
    def _complete(self, model, body, pictures=()):
        ids, logprobs, generator = [], [], torch.Generator().manual_seed(body.get("seed", 0))
        while len(ids) < body["max_tokens"]:
            if pictures:
                raw = plain_images.logits(model, self.processor, body["prompt"] + ids, pictures)[-1]
            else:
                raw = model(input_ids=torch.tensor([body["prompt"] + ids])).logits[0, -1]
            logits = raw.clone()
            for token, bias in (body.get("logit_bias") or {}).items():
                logits[int(token)] += bias
            logits /= body["temperature"] or 1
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
