"""A reward behind a URL: POST {prompts, responses, columns}, and read {rewards}."""

import json
from collections.abc import Collection
from typing import Any

from ray_rlhf.config.rewards import HttpReward
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import RewardError
from ray_rlhf.core.images import Image
from ray_rlhf.core.records import Failed
from ray_rlhf.rewards.base import Batch
from ray_rlhf.rewards.client import RewardClient


class Http:
    def __init__(self, settings: HttpReward, config: Config) -> None:
        self.client = RewardClient(settings, settings.url, settings.headers)
        self.sends_images = not settings.ignore_images

    @staticmethod
    def check(settings: HttpReward, config: Config, columns: Collection[str]) -> None:
        """The server is first asked when there are samples, so it may start beside the run."""

    def __call__(self, batch: Batch) -> Any:
        # A DataFrame's empty cells are NaN, which JSON lacks.
        columns = json.loads(json.dumps(batch.columns, default=str), parse_constant=lambda _: None)
        body: dict[str, Any] = {
            "prompts": [sample.prompt.content for sample in batch.samples],
            "responses": [sample.response.text for sample in batch.samples],
            "columns": columns,
        }
        if episodes := [
            sample.response.episode for sample in batch.samples if sample.response.episode
        ]:
            body["messages"] = [episode.messages for episode in episodes]
        if self.sends_images and any(batch.images):
            body["images"] = batch.converted_images(Image.data_url)
        with self.client.posting() as post:
            self.client.check(reply := post(body))
        try:
            rewards = reply.json["rewards"]
        except (KeyError, TypeError):
            raise RewardError(
                f'{self.client.who} should get {{"rewards": [...]}}, not {reply.text!r:.200}'
            ) from None
        return list(map(_outcome, rewards)) if isinstance(rewards, list) else rewards


def _outcome(entry: Any) -> Any:
    is_failure = isinstance(entry, dict) and "failed" in entry
    return Failed(str(entry["failed"])) if is_failure else entry
