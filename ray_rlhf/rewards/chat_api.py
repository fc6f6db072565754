"""Chat completions, as OpenAI, Azure OpenAI and the servers that imitate them give them."""

import re
from typing import Any

from ray_rlhf.config.rewards import JudgeReward
from ray_rlhf.core import notices
from ray_rlhf.core.errors import RewardError
from ray_rlhf.core.http_client import HttpReply
from ray_rlhf.core.records import Failed
from ray_rlhf.core.retrying import Outage, raise_if_passing
from ray_rlhf.rewards.client import Post, RewardClient

_TOO_LONG = re.compile(r"(?i)context[ _](length|size|window)|too long|request too large")
_FILTERED = re.compile(
    r"content_filter|ResponsibleAIPolicyViolation"  # Azure
    r"|invalid_prompt|content_policy_violation|cyber_policy"  # OpenAI
)


class ChatApi:
    """What a sample can cause is a `Failed`, and any other fault of the server's is an error."""

    def __init__(self, settings: JudgeReward) -> None:
        base, mark, query = settings.url.partition("?")
        url = f"{base.rstrip('/').removesuffix('/chat/completions')}/chat/completions{mark}{query}"
        headers = _key_headers(url, settings.api_key) if settings.api_key else {}
        self.client = RewardClient(settings, url, headers, settings.concurrency, _raise_if_dropped)
        self.fields = settings.request | {"model": settings.model}

    def complete(self, post: Post, messages: list[dict[str, Any]]) -> str | Failed:
        reply = self._ask(post, messages)
        if reply.status == 413 or (reply.status in (400, 429) and _TOO_LONG.search(reply.text)):
            return Failed("the sample is too long for the judge")
        if reply.status in (400, 403) and _FILTERED.search(reply.text):
            return Failed("the judge's server filtered the sample")
        self.client.check(reply)
        choice = _choice(reply)
        if (ending := str(choice.get("finish_reason"))).startswith(("length", "content_filter")):
            return Failed(f"the judge's reply was cut off ({ending})")
        if not isinstance(message := choice.get("message"), dict):
            raise RewardError(
                f"{self.client.who} should get a chat completion, not {self.client.quoted(reply)!r}"
            )
        return _text(message.get("content"))

    def _ask(self, post: Post, messages: list[dict[str, Any]]) -> HttpReply:
        """Reasoning models refuse any temperature but their own."""
        fields = self.fields
        reply = post(fields | {"messages": messages})
        if reply.status == 400 and fields.get("temperature") == 0 and "temperature" in reply.text:
            fields = {name: value for name, value in fields.items() if name != "temperature"}
            if (reply := post(fields | {"messages": messages})).ok:
                self.fields = fields
                notices.post(
                    f"The model of {self.client.who} refuses temperature 0, so it gets none"
                )
        return reply


def _key_headers(url: str, key: str) -> dict[str, str]:
    """Azure's versioned API takes a key in `api-key`, and only an Entra ID token as a bearer."""
    is_azure = "/openai/deployments/" in url or "api-version=" in url
    is_token = key.startswith("eyJ")  # as every JWT does
    bearer = {"Authorization": f"Bearer {key}"}
    return bearer | {"api-key": key} if is_azure and not is_token else bearer


def _raise_if_dropped(reply: HttpReply) -> None:
    """A server that fails after it has sent status 200 says so in the body."""
    if not reply.ok:
        return
    if (ending := _choice(reply).get("finish_reason")) in ("abort", "error"):
        raise Outage(f"finish_reason {ending}")
    match reply.json:
        case {"error": {"code": int(status)}}:
            raise_if_passing(status, reply.headers, reply.text)


def _choice(reply: HttpReply) -> dict[str, Any]:
    match reply.json:
        case {"choices": [dict(choice), *_]}:
            return choice
    return {}


def _text(content: Any) -> str:
    """Content may be a list of parts, of which reasoning and refusals are no text."""
    match content:
        case str(text) | {"type": "text" | "output_text", "text": str(text)}:
            return text
        case list(parts):
            return "".join(map(_text, parts))
    return ""
