"""How long a sampled prompt and its response may be, given the settings and the model's context."""

import sys
from dataclasses import dataclass, replace
from typing import Self

from ray_rlhf.config.settings import Config
from ray_rlhf.errors import InputError

# What is assumed of lengths that the settings leave open and that cannot be known beforehand.
USUAL_PROMPT, USUAL_RESPONSE, USUAL_OBSERVATION = 1024, 256, 512


@dataclass(frozen=True)
class Limits:
    """All are in tokens, and are `sys.maxsize` where there is no limit."""

    prompt: int
    response: int  # or one turn of an episode
    total: int  # of a prompt and all that follows it
    open_ended: bool  # `rollout.max_new_tokens` is auto, so a long prompt leaves less room
    turns: int = 0  # of an episode; 0 without `env`
    opening: int = 0  # what an episode's limit allows for its prompt, which `reset` may extend

    @classmethod
    def of(cls, config: Config, context: int | None, seq2seq: bool = False) -> Self:
        """`context` is the model's. In a seq2seq model, prompt and response each have their own."""
        data, rollout, env = config.data, config.rollout, config.env
        context = min(context or sys.maxsize, or_unlimited(rollout.context_tokens))
        open_ended = rollout.max_new_tokens == "auto"
        response = reserved = rollout.most_new_tokens
        if open_ended:  # a prompt that is cut anyway should leave room for an answer
            response = min(response, context)
            reserved = min(USUAL_RESPONSE, context // 2) if data.truncates else 1
        elif response >= context:
            holder = config.model.name
            if context == rollout.context_tokens:
                holder = "the context (rollout.context_tokens, or the teacher's)"
            raise InputError(
                f"rollout.max_new_tokens is {response}, but {holder} holds only {context} tokens "
                "in all"
            )
        prompt = min(or_unlimited(data.max_prompt_tokens), context - (0 if seq2seq else reserved))
        if not env:
            return cls(prompt, response, sys.maxsize if seq2seq else context, open_ended)
        total = min(context, or_unlimited(env.max_tokens))
        opening = USUAL_PROMPT if data.max_prompt_tokens == "auto" else data.max_prompt_tokens
        if env.max_tokens != "auto":
            opening = total
        return cls(min(prompt, total - 1), response, total, open_ended, env.max_turns, opening)

    @property
    def expected(self) -> Self:
        """The lengths to plan speed and memory for. Few responses come near an open-ended limit."""
        if not self.open_ended:
            return self
        return replace(self, response=min(self.response, USUAL_RESPONSE))

    def room(self, prompt: int) -> int:
        """The most that a response to a prompt of this length may have."""
        return min(self.response, self.total - prompt) if self.open_ended else self.response

    def longest(self, prompt: int) -> int:
        """The most that a sample with a prompt of this length may have, with that prompt."""
        if not self.turns:
            return prompt + self.room(prompt)
        turns = self.turns * (self.response + USUAL_OBSERVATION)
        return min(max(prompt, self.opening) + turns, self.total)

    def longest_in(self, config: Config) -> int:
        """The run's longest sample. Before its rows are read, prompts are taken to be usual."""
        return self.longest(config.data.longest_prompt or min(self.prompt, USUAL_PROMPT))


NO_SAMPLES = Limits(0, 0, 0, open_ended=False)  # of a run that samples nothing


def or_unlimited(limit: int | str) -> int:
    return limit if isinstance(limit, int) else sys.maxsize
