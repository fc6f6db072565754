"""A reward behind a URL: POST {prompts, responses, columns}, and read {rewards}."""

import json
from collections.abc import Collection
from typing import Any

import requests
from requests.adapters import HTTPAdapter, Retry

from ray_rlhf.config.rewards import HttpReward
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import RewardError, first_line
from ray_rlhf.rewards.base import Batch


class Http:
    def __init__(self, settings: HttpReward, config: Config) -> None:
        self.settings = settings
        retry = Retry(
            total=settings.retries,
            backoff_factor=0.5,
            allowed_methods=["POST"],
            status_forcelist=[429, 500, 502, 503, 504],
            raise_on_status=False,
        )
        self.session = requests.Session()
        self.session.headers["Content-Type"] = "application/json"
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, HTTPAdapter(max_retries=retry))

    @staticmethod
    def check(settings: HttpReward, config: Config, columns: Collection[str]) -> None:
        """The server is first asked when there are samples, so it may start beside the run."""

    def __call__(self, batch: Batch) -> Any:
        body = {
            "prompts": [sample.prompt.content for sample in batch.samples],
            "responses": [sample.response.text for sample in batch.samples],
            "columns": batch.columns,
        }
        who = f"the reward '{self.settings.id}'"
        try:
            reply = self.session.post(self.settings.url, json.dumps(body, default=str))
        except requests.RequestException as error:
            raise RewardError(f"{who} cannot reach its server: {first_line(error)}") from None
        if not reply.ok:
            raise RewardError(f"{who} got status {reply.status_code}: {reply.text[:200]}")
        try:
            return reply.json()["rewards"]
        except (ValueError, KeyError, TypeError):
            raise RewardError(
                f'{who} should get {{"rewards": [...]}}, not {reply.text[:200]!r}'
            ) from None
