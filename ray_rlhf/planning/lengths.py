"""The lengths that `plan` assumes, since the rows that it is given may only stand in for others."""

from typing import NamedTuple

from ray_rlhf.config.limits import USUAL_PROMPT, USUAL_RESPONSE, Limits
from ray_rlhf.config.settings import Config
from ray_rlhf.data.tokenized import TokenizedData


class Lengths(NamedTuple):
    """The tokens of the longest prompt and response."""

    prompt: int
    response: int


def in_rows(config: Config, data: TokenizedData, limits: Limits) -> Lengths:
    """Online, the response is the one that is expected."""
    if config.online:
        return Lengths(data.longest_prompt, limits.expected.response)
    prompt, response = data.longest_prompt, 0
    for tokens in (tokens for row in data.train for tokens in row.sequences):
        own = len(tokens.prompt)
        prompt, response = max(prompt, own), max(response, len(tokens.ids) - own)
    return Lengths(prompt, response)


def from_limits(config: Config, rows: Lengths | None, limits: Limits, context: int) -> Lengths:
    """Each length is the user's limit, or else that of the `rows`, or else a usual one."""
    prompt, response = rows or (USUAL_PROMPT, USUAL_RESPONSE)
    if config.data.max_prompt_tokens != "auto":
        prompt = config.data.max_prompt_tokens
    if config.online:
        return Lengths(min(prompt, limits.prompt), limits.expected.response)
    if config.data.max_response_tokens != "auto":
        response = config.data.max_response_tokens
    return Lengths(min(prompt, context), min(response, context))


def describe(config: Config, lengths: Lengths, rows: Lengths | None) -> str:
    """Says where each length is from, and how to plan for another."""

    def source(setting: str, given: object) -> str:
        if given != "auto":
            return setting
        return f"{'the longest in the rows' if rows else 'a guess'}; set {setting} for another"

    prompt = source("data.max_prompt_tokens", config.data.max_prompt_tokens)
    response = source("data.max_response_tokens", config.data.max_response_tokens)
    if config.online:
        response = "rollout.max_new_tokens"
        if config.rollout.max_new_tokens == "auto":
            response = f"a guess; set {response} for another"
    return (
        f"They assume prompts of {lengths.prompt} tokens ({prompt}), and responses of "
        f"{lengths.response} ({response})"
    )
