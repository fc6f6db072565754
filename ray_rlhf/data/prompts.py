"""Tokenising items for sampling."""

from dataclasses import replace

from ray_rlhf.config.limits import Limits
from ray_rlhf.config.rewards import ModelReward
from ray_rlhf.config.settings import Config
from ray_rlhf.config.to_specs import length_spec
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.records import Chat, Prompt
from ray_rlhf.data.cells import Cells
from ray_rlhf.data.encoding import Encoder
from ray_rlhf.data.files import SourceRow
from ray_rlhf.data.items import Item, as_messages
from ray_rlhf.data.row_counts import RowCounts, TooLong
from ray_rlhf.data.truncation import (
    FEWER_IMAGE_TOKENS,
    IMAGES_TOO_LONG,
    check_omissions,
    shorten_prompt,
)
from ray_rlhf.text.image_marks import images_in, readable


class PromptEncoder:
    """An item goes in, and a `Prompt` within the limit comes out. May raise `Dropped`."""

    def __init__(self, config: Config, encoder: Encoder) -> None:
        limits = Limits.of(length_spec(config), encoder.context, encoder.seq2seq)
        self.encoder, self.limit, self.episodic = encoder, limits.prompt, config.env is not None
        self.offers_tools = self.episodic and not config.has_agent
        self.cause, self.advice = _cause_of_limit(config, limits, encoder.seq2seq)
        self.reward_models = [one for one in config.rewards if isinstance(one, ModelReward)]

    def __call__(self, item: Item, counts: RowCounts) -> Prompt:
        encoder = self.encoder
        if self.offers_tools:
            item = self._with_env_tools(item)
        ids, shown = encoder.prompt(item), item
        images = images_in(as_messages(item.prompt), item.images) if item.images else ()
        for reward in self.reward_models if images else ():
            reward.check_may_ignore_images()
        omissions = [] if self.episodic else encoder.omissions(item, [])
        check_omissions(omissions, encoder)
        for omission in omissions:
            counts.shorten(item, omission)
        if len(ids) > self.limit:
            reason = f"the prompt is over {self.limit} tokens ({self.cause})"
            if not encoder.settings.truncates:
                advice = FEWER_IMAGE_TOKENS if images else self.advice
                raise TooLong(reason, f"{advice}, or set data.truncate to left or right")
            cut = shorten_prompt(
                item, encoder, lambda shorter: len(encoder.prompt(shorter)), self.limit
            )
            if cut is None and images:
                raise TooLong(IMAGES_TOO_LONG, FEWER_IMAGE_TOKENS)
            if cut is None:
                raise InputError(
                    f"the templates and the system prompt alone fill the {self.limit} tokens that "
                    f"a prompt may have; {self.advice}"
                )
            counts.shorten(item, reason)
            ids, shown = encoder.prompt(cut), cut
        columns = {name: value for name, value in item.columns.items() if name != "prompt"}
        continued = not encoder.seq2seq and (item.raw or not encoder.chat)
        chat = Chat(encoder.turns(shown.prompt), item.template_arguments) if self.episodic else None
        content = readable(item.prompt) if images else item.prompt
        return Prompt(content, ids, columns, continued, chat, images)

    def _with_env_tools(self, item: Item) -> Item:
        """Only `env`'s tools can be called. A row's `tools` may choose among them, by name."""
        known = {tool["function"]["name"]: tool for tool in self.encoder.tools or ()}
        own = [tool["function"].get("name") for tool in item.template_arguments.get("tools", ())]
        cells = Cells(SourceRow(item.origin, item.columns), {})
        if not own and cells.has("tools") and (named := cells.structure("tools")):
            own = list(map(str, named)) if isinstance(named, list) else [str(named)]
        if missing := [name for name in own if name not in known]:
            raise InputError(f"the row's tools include '{missing[0]}', which env does not have")
        tools = [known[name] for name in own or known]
        arguments = item.template_arguments | ({"tools": tools} if tools else {})
        text = self.encoder.template.render(self.encoder.turns(item.prompt), **arguments)
        if not all(tool["function"]["name"] in text for tool in tools):
            raise InputError(
                "the chat template does not show the tools to the model; set model.chat_template, "
                "or describe each by name in data.system_prompt"
            )
        return replace(item, template_arguments=arguments)


def _cause_of_limit(config: Config, limits: Limits, seq2seq: bool) -> tuple[str, str]:
    """What limits a prompt's length, and how to allow more."""
    if limits.prompt == config.data.max_prompt_tokens:
        return "data.max_prompt_tokens", "raise data.max_prompt_tokens"
    if config.env and limits.prompt + 1 == config.env.max_tokens:
        return "env.max_tokens", "raise env.max_tokens"
    context, advice = "the model's context", "choose a model with a longer context"
    if config.rollout.context_tokens != "auto":
        context, advice = "rollout.context_tokens", "allow a longer context"
    if seq2seq:
        return context, advice
    if limits.open_ended:
        return f"{context}, less room for a response", advice
    return f"{context}, less rollout.max_new_tokens", "lower rollout.max_new_tokens"
