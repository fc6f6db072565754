"""How long a sampled prompt and its response may be, given the settings and the model's context."""

import sys
from dataclasses import dataclass, replace
from typing import Self

from ray_rlhf.core.errors import InputError

# What is assumed of lengths that the settings leave open and that cannot be known beforehand.
USUAL_PROMPT, USUAL_RESPONSE, USUAL_OBSERVATION = 1024, 256, 512


@dataclass(frozen=True)
class LengthSpec:
    """The lengths that a run asks for, in tokens. `Limits.of` fits them to a model's context."""

    model_name: str
    context: int  # of a prompt with its response, or `sys.maxsize`
    prompt: int | None
    truncates: bool  # a longer prompt is cut, and not left out
    longest_prompt: int  # in the data; 0 until it is read
    response: int
    open_ended: bool  # a response has only what its prompt leaves of the context
    turns: int  # of an episode; 0 without `env`
    episode: int | None


@dataclass(frozen=True)
class Limits:
    """All are in tokens, and are `sys.maxsize` where there is no limit."""

    prompt: int
    response: int  # or one turn of an episode
    total: int  # of a prompt and all that follows it
    open_ended: bool  # a long prompt leaves less room, as under `rollout.max_new_tokens: auto`
    context: int = sys.maxsize  # the model's
    turns: int = 0  # of an episode; 0 without `env`
    opening: int = 0  # what an episode's limit allows for its prompt, which `reset` may extend

    @classmethod
    def of(cls, spec: LengthSpec, context: int | None, seq2seq: bool = False) -> Self:
        """`context` is the model's. In a seq2seq model, prompt and response each have their own."""
        context, open_ended = min(context or sys.maxsize, spec.context), spec.open_ended
        response = reserved = spec.response
        if open_ended:  # a prompt that is cut anyway should leave room for an answer
            response = min(response, context)
            reserved = min(USUAL_RESPONSE, context // 2) if spec.truncates else 1
        elif response >= context:
            holder = spec.model_name
            if context == spec.context:
                holder = "the context (rollout.context_tokens, or the teacher's)"
            raise InputError(
                f"rollout.max_new_tokens is {response}, but {holder} holds only {context} tokens "
                "in all"
            )
        prompt = min(spec.prompt or sys.maxsize, context - (0 if seq2seq else reserved))
        if not spec.turns:
            return cls(prompt, response, sys.maxsize if seq2seq else context, open_ended, context)
        total = min(context, spec.episode or sys.maxsize)
        opening = total if spec.episode else spec.prompt or USUAL_PROMPT
        prompt = min(prompt, total - 1)
        return cls(prompt, response, total, open_ended, context, spec.turns, opening)

    def with_response(self, tokens: int | None) -> Self:
        """With a request's own limit on responses, if it has one. The context still bounds them."""
        if tokens is None:
            return self
        if tokens < 1:
            raise InputError(f"max_new_tokens should be at least 1, not {tokens}")
        return replace(self, response=min(tokens, self.context), open_ended=True)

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

    def longest_in(self, spec: LengthSpec) -> int:
        """The run's longest sample. Before its rows are read, prompts are taken to be usual."""
        return self.longest(spec.longest_prompt or min(self.prompt, USUAL_PROMPT))


NO_SAMPLES = Limits(0, 0, 0, open_ended=False)  # of a run that samples nothing


def or_unlimited(limit: int | str) -> int:
    return limit if isinstance(limit, int) else sys.maxsize
