"""A reward behind a URL: POST {prompts, responses, columns}, and read {rewards}."""

import json
from collections.abc import Collection
from typing import Any

import requests
from requests.adapters import HTTPAdapter, Retry

from ray_rlhf.config.rewards import HttpReward, JudgeReward
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import RewardError, first_line
from ray_rlhf.rewards.base import Batch


class JsonClient:
    """Posts JSON to a reward's server, with retries. Its errors name the reward."""

    def __init__(
        self,
        who: str,
        url: str,
        settings: HttpReward | JudgeReward,
        key: str | None = None,
        connections: int = 1,
    ) -> None:
        self.who, self.url, self.key, self.timeout = who, url, key, settings.timeout
        retry = Retry(
            total=settings.retries,
            backoff_factor=0.5,
            allowed_methods=["POST"],
            status_forcelist=[429, 500, 502, 503, 504],
            raise_on_status=False,
        )
        self.session = requests.Session()
        self.session.headers["Content-Type"] = "application/json"
        if key:
            self.session.headers["Authorization"] = f"Bearer {key}"
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, HTTPAdapter(max_retries=retry, pool_maxsize=connections))

    def post(self, body: dict[str, Any]) -> requests.Response:
        text = json.dumps(body, default=str)
        try:
            # The reward's own deadline comes first. This one ends the threads that it abandons.
            return self.session.post(self.url, text, timeout=self.timeout + 5)
        except requests.RequestException as error:
            raise RewardError(f"{self.who} cannot reach its server: {first_line(error)}") from None

    def check(self, reply: requests.Response) -> None:
        if not reply.ok:
            text = reply.text.replace(self.key, "(hidden)") if self.key else reply.text
            raise RewardError(f"{self.who} got status {reply.status_code}: {text[:200]}")


class Http:
    def __init__(self, settings: HttpReward, config: Config) -> None:
        self.client = JsonClient(f"the reward '{settings.id}'", settings.url, settings)

    @staticmethod
    def check(settings: HttpReward, config: Config, columns: Collection[str]) -> None:
        """The server is first asked when there are samples, so it may start beside the run."""

    def __call__(self, batch: Batch) -> Any:
        body: dict[str, Any] = {
            "prompts": [sample.prompt.content for sample in batch.samples],
            "responses": [sample.response.text for sample in batch.samples],
            "columns": batch.columns,
        }
        if episodes := [one.response.episode for one in batch.samples if one.response.episode]:
            body["messages"] = [episode.messages for episode in episodes]
        self.client.check(reply := self.client.post(body))
        try:
            return reply.json()["rewards"]
        except (ValueError, KeyError, TypeError):
            raise RewardError(
                f'{self.client.who} should get {{"rewards": [...]}}, not {reply.text[:200]!r}'
            ) from None
