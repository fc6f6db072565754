"""From a call to the model's prompt, and from the sampled turn to its completion."""

from collections.abc import Sequence

from ray_rlhf.config.data import DataSettings
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.records import Messages, Response
from ray_rlhf.data.encoding import Encoder
from ray_rlhf.data.items import Item, with_system_prompt
from ray_rlhf.envs.codec import EpisodeCodec
from ray_rlhf.serving.calls import ApiError, Completion, FinishReason, ModelCall, TokenLogprob

_LONGEST_TOKEN = 256  # in characters; a prompt that cannot fit even so is not tokenised
_NO_IMAGES = "images_not_supported"


class CallCodec:
    """A served model and one in training use this alike, so they see the same prompts."""

    def __init__(self, codec: EpisodeCodec, data: DataSettings, seq2seq: bool = False) -> None:
        self.codec, self.system_prompt = codec, data.system_prompt
        self.encoder = Encoder(codec.tokenizer, data, seq2seq)

    def messages(self, call: ModelCall) -> Messages:
        """Those that the model is shown. The run's system prompt is the default."""
        assert isinstance(call.prompt, list)
        return with_system_prompt(self.system_prompt, call.prompt)

    def prompt(self, call: ModelCall, limit: int, setting: str = "") -> list[int]:
        """Raises an `ApiError` unless it leaves a token's room in `limit`, which `setting` sets."""
        tokenizer = self.codec.tokenizer
        if isinstance(call.prompt, tuple):
            ids = list(call.prompt)
            if not all(0 <= token < len(tokenizer) for token in ids):
                raise ApiError("The prompt has an id that is not a token.", param="prompt")
        elif len(str(call.prompt)) + len(str(call.arguments)) > limit * _LONGEST_TOKEN:
            raise too_long(limit, "far more", setting)
        elif isinstance(call.prompt, str):
            ids = self.encoder.prompt(Item("", call.prompt, raw=True)) if call.prompt else []
        else:
            ids = self._rendered(call)
        if not ids:
            raise ApiError("The prompt is empty.", param="prompt")
        if len(ids) >= limit:
            raise too_long(limit, len(ids), setting)
        return ids

    def completion(self, call: ModelCall, prompt: list[int], turn: Response) -> Completion:
        """`turn` has only this call's tokens and log-probs, and its text has no stop string."""
        message = {"role": "assistant", "content": turn.text}
        if isinstance(call.prompt, list):
            message, _ = self.codec.parse(turn, prompt, call.arguments.get("tools", []))
        reason: FinishReason = "tool_calls" if "tool_calls" in message else "stop"
        logprobs = None if call.logprobs is None else self.logprobs(prompt, turn.ids, turn.logprobs)
        return Completion(
            message, reason if turn.ended else "length", len(prompt), len(turn.ids), logprobs
        )

    def logprobs(
        self, before: list[int], ids: list[int], values: Sequence[float]
    ) -> list[TokenLogprob]:
        spell, special = self.codec.detokenizer.token_bytes, self.codec.detokenizer.special_texts
        return [
            TokenLogprob(spell(token, [last]), value, special=token in special)
            for last, token, value in zip([before[-1], *ids], ids, values, strict=False)
        ]

    def _rendered(self, call: ModelCall) -> list[int]:
        """The text of a user or a tool never becomes a special token."""
        codec = self.codec
        if not codec.tokenizer.chat_template:
            raise ApiError("This model has no chat template; use /v1/completions.", param="model")
        if call.images and isinstance(refusal := codec.processor, str):
            raise ApiError(f"The request has an image, but {refusal}.", 400, _NO_IMAGES, "messages")
        messages = [
            message | {"content": codec.escape(message["content"])}
            if message["role"] in ("user", "tool")
            else message
            for message in self.messages(call)
        ]
        try:
            ids = codec.prompt(messages, call.arguments, call.images)
        except InputError as error:
            raise ApiError(f"On these messages, {error}", param="messages") from None
        names = [tool["function"]["name"] for tool in call.arguments.get("tools", ())]
        shown = codec.detokenizer.decode(ids) if names else ""
        if not all(name in shown for name in names):
            raise ApiError(
                "This model's chat template does not show tools; set model.chat_template.",
                param="tools",
            )
        return ids


def too_long(limit: int, tokens: int | str, setting: str = "") -> ApiError:
    """Clients recognise this error by its code, or by OpenAI's own first words."""
    advice = f" (see {setting})" if setting else ""
    return ApiError(
        f"This model's maximum context length is {limit} tokens, but the request needs {tokens}"
        f"{advice}.",
        code="context_length_exceeded",
        param="messages",
    )
