"""Tokenising items for sampling."""

from ray_rlhf.config.settings import Config
from ray_rlhf.data.encoding import Encoder
from ray_rlhf.data.items import Item
from ray_rlhf.data.row_counts import Dropped, RowCounts
from ray_rlhf.data.truncation import shorten_prompt
from ray_rlhf.errors import InputError
from ray_rlhf.records import Prompt


class PromptEncoder:
    """An item goes in, and a `Prompt` comes out, truncated to the limit. May raise `Dropped`."""

    def __init__(self, config: Config, encoder: Encoder) -> None:
        self.encoder, self.limit = encoder, config.data.max_prompt_tokens
        if context := encoder.context:
            new_tokens = config.rollout.max_new_tokens
            if new_tokens >= context:
                raise InputError(
                    f"rollout.max_new_tokens is {new_tokens}, but {config.model.name} holds only "
                    f"{context} tokens in all"
                )
            self.limit = min(self.limit, context if encoder.seq2seq else context - new_tokens)

    def __call__(self, item: Item, counts: RowCounts) -> Prompt:
        encoder = self.encoder
        ids = encoder.prompt(item)
        for omission in encoder.omissions(item, []):
            counts.shorten(item, omission)
        if len(ids) > self.limit:
            reason = f"the prompt is over {self.limit} tokens (data.max_prompt_tokens)"
            if encoder.settings.truncate == "drop":
                raise Dropped(reason)
            counts.shorten(item, reason)
            cut = shorten_prompt(item, encoder, lambda one: len(encoder.prompt(one)), self.limit)
            if cut is None:
                raise InputError(
                    f"the templates and the system prompt alone fill the {self.limit} tokens that "
                    "a prompt may have; raise data.max_prompt_tokens"
                )
            ids = encoder.prompt(cut)
        columns = {name: value for name, value in item.columns.items() if name != "prompt"}
        continued = not encoder.seq2seq and (item.raw or not encoder.chat)
        return Prompt(item.prompt, ids, columns, continued)
