"""A vLLM server that the user runs."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray_rlhf.config.specs import ServerSpec
from ray_rlhf.core.errors import InputError, RunError
from ray_rlhf.core.retrying import Outage, Service
from ray_rlhf.rollout.vllm.adapter import ServedAdapter
from ray_rlhf.rollout.vllm.client import OUTAGE_SECONDS, Client, Refused, ServerDown
from ray_rlhf.rollout.vllm.images import server_flags
from ray_rlhf.rollout.vllm.server import Server


class JoinedServer(Server):
    max_stop_strings = 4  # the default of VLLM_MAX_STOP_STRINGS

    def __init__(self, spec: ServerSpec, url: str, adapter: ServedAdapter) -> None:
        super().__init__(spec)
        self.client, self.served = Client(url, os.environ.get("VLLM_API_KEY")), adapter
        self.patience = min(spec.wait_seconds, OUTAGE_SECONDS)
        self.load_advice = (
            f"The server needs --enable-lora --max-lora-rank {adapter.max_rank}, "
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and the run's folder at the same path"
        )
        flags = shlex.join(server_flags(adapter.spec.base))
        self.image_advice = f"For images the server needs {flags}, and no --language-model-only"

    def bring_up(self) -> None:
        try:
            self._wait_for(lambda: self.failure or self.client.healthy())
        except Outage:
            raise RunError(
                f"{self.describe()} has given no answer for {self.patience:g} s. Start it, and "
                "give the same command to resume"
            ) from None

    def describe(self) -> str:
        return f"The vLLM server at {self.client.url}"

    def make_room(self, tokens: int) -> None:
        self.check(tokens)

    def check(self, tokens: int) -> None:
        """Refuse a server whose samples would not be the policy's, or could not have `tokens`."""
        try:
            # One that gives no answer at all is more likely a wrong address than an outage.
            self._wait_for(lambda: (self.client.health() or 0) < 500)
            fault = self._fault(tokens)
        except (Outage, ServerDown, Refused) as error:
            fault = f"cannot be used, as {error}"
        except (KeyError, TypeError):
            fault = "does not list its models as vLLM does"
        if fault:
            raise InputError(f"rollout.vllm.urls: {self.client.url} {fault}")

    def _wait_for(self, is_ready: Callable[[], object]) -> None:
        def attempt() -> None:
            if not is_ready():
                raise Outage("it is not healthy")

        Service(self.describe(), self.patience).call(attempt)

    def _fault(self, most: int) -> str | None:
        base = self.served.spec.base
        bases = [
            model for model in self.client.get("/v1/models")["data"] if not model.get("parent")
        ]
        names = [one.get(key) or "" for one in bases for key in ("root", "id")]
        if not any(_same_model(name, base.name) for name in names):
            return (
                f"serves {next(filter(None, names), 'nothing')}, and model.name is "
                f"{base.name}. If that is a copy, start it with --served-model-name "
                f"{base.name}"
            )
        if (length := bases[0].get("max_model_len") or most) < most:
            return (
                f"has --max-model-len {length}, and a sample may have {most} tokens; raise that, "
                f"or set rollout.context_tokens={length}"
            )
        if self.spec.needs_processed_logprobs:
            # Of the only token that may be drawn, a processed log-prob is 0.
            probe: dict[str, Any] = dict(prompt=[0], max_tokens=1, temperature=1, top_k=1)
            if self.client.complete(model=bases[0]["id"], **probe)[1] != [0]:
                return (
                    "needs --logprobs-mode processed_logprobs for top_k, top_p or a temperature "
                    "other than 1"
                )
        return None


def _same_model(served: str, name: str) -> bool:
    """By name, by folder, or as a hub model's folder in the cache."""
    cached = f"/models--{name.replace('/', '--')}/snapshots/"
    return bool(served) and (cached in served or Path(served).resolve() == Path(name).resolve())
