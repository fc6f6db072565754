"""From a call's tokens, as they come, to its deltas."""

from collections.abc import Sequence
from dataclasses import replace

from ray_rlhf.envs.codec import EpisodeCodec
from ray_rlhf.serving.calls import Completion, Delta, ModelCall, TokenLogprob
from ray_rlhf.text.replies.parser import MESSAGE
from ray_rlhf.text.replies.streaming import ReplyStream, continuing
from ray_rlhf.text.streaming import TextStream


class DeltaStream:
    """The deltas add up to a prefix of each part of the completion that `finish` returns."""

    def __init__(
        self,
        codec: EpisodeCodec,
        call: ModelCall,
        context: list[int],
        stop: Sequence[str],
        starts_in_reasoning: bool,
    ) -> None:
        chats, has_tools = isinstance(call.prompt, list), bool(call.arguments.get("tools"))
        self.special_texts = codec.detokenizer.special_texts
        self.text = TextStream(codec.detokenizer, context, stop, special=chats)
        has_channels = MESSAGE in codec.reserved.values()
        self.reply = ReplyStream(starts_in_reasoning, has_tools, has_channels) if chats else None
        # A response template may define a markup of calls whose start we cannot see.
        owners = codec.parser.env, codec.tokenizer
        self.holds_content = has_tools and any(
            getattr(owner, "response_template", None) for owner in owners
        )
        self.reasoning: list[str] = []
        self.content: list[str] = []
        self.logprobs: list[TokenLogprob] = []  # they wait for a delta that has text

    def add(self, tokens: Sequence[int], logprobs: Sequence[TokenLogprob]) -> Delta | None:
        reasoning = content = ""
        for token in tokens:
            thought, said = "", self.text.add(token)
            if self.reply:
                thought, said = self.reply.add(said, token in self.special_texts)
            reasoning += thought
            content += "" if self.holds_content else said
        self.logprobs += logprobs
        if not (reasoning or content):
            return None
        self.reasoning.append(reasoning)
        self.content.append(content)
        delta, self.logprobs = Delta(reasoning, content, self.logprobs), []
        return delta

    def finish(self, completion: Completion) -> Completion:
        message = dict(completion.message)
        for key, pieces in ("reasoning_content", self.reasoning), ("content", self.content):
            if sent := "".join(pieces):
                message[key] = continuing(sent, message.get(key, ""))
        return replace(completion, message=message)
