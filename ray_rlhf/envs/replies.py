"""Reading replies under a run's own chat template, and the turns with which it is probed."""

from functools import cached_property
from typing import Any

import transformers as hf

from ray_rlhf.config.data import DataSettings
from ray_rlhf.config.env import EnvSettings
from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.records import Messages, Response
from ray_rlhf.text.chat import common_prefix
from ray_rlhf.text.detokenizer import Detokenizer
from ray_rlhf.text.replies import Call, Reply, Schemas, parse_reply
from ray_rlhf.text.replies.tool_calls import as_call, malformed
from ray_rlhf.text.template import ChatTemplate


class ReplyParser:
    """`parse_reply`, with a response template for a markup that it does not know."""

    def __init__(
        self, env: EnvSettings | None, data: DataSettings, tokenizer: hf.PreTrainedTokenizerBase
    ) -> None:
        self.env, self.data, self.tokenizer = env, data, tokenizer
        self.detokenizer = Detokenizer(tokenizer)

    def parse(self, response: Response, before: list[int], tools: Schemas) -> Reply:
        """`before` has the tokens that the response follows."""
        reply = parse_reply(response, tools)
        if not self._response_template or not response.ids:
            return reply
        ids = self.detokenizer.whole_characters(response.ids)
        try:
            parsed = self.tokenizer.parse_response(
                ids, self._response_template, prefix=before, tools=tools
            )
            calls = [as_call(call.get("function", call)) for call in parsed.get("tool_calls") or ()]
            content = (parsed.get("content") or "").strip()
        except Exception as error:  # its parsers raise whatever their libraries do
            return reply._replace(calls=[malformed(first_line(error))])
        return Reply(reply.reasoning, content, calls) if calls else reply

    @cached_property
    def _response_template(self) -> dict[str, Any] | None:
        """The user's, or else the tokenizer's if we cannot read what the chat template writes."""
        if self.env and self.env.response_template:
            return self.env.response_template
        if not (own := getattr(self.tokenizer, "response_template", None)):
            return None
        try:
            _, written = written_call(ChatTemplate(self.tokenizer, self.data), "tool", "?")
        except InputError:
            return own
        calls = parse_reply(Response([], [], written, True), []).calls
        return None if calls == [Call("tool", {"text": "?"})] else own


def written_call(template: ChatTemplate, name: str, text: str, **arguments: Any) -> tuple[str, str]:
    """A prompt, and what the template writes after it for a call with this `text` argument."""
    asked = [{"role": "user", "content": "?"}]
    prompt = template.render(asked, **arguments, add_generation_prompt=True)
    whole = template.render([*asked, stand_in(text, [result_message(name, "", 0)])], **arguments)
    return prompt, whole[len(common_prefix(prompt, whole)) :]


def result_message(name: str, text: str, number: int) -> dict[str, Any]:
    """Mistral's templates want each call to have an id of nine characters."""
    return {"role": "tool", "name": name, "tool_call_id": f"call{number:05}", "content": text}


def stand_in(text: str, results: Messages) -> dict[str, Any]:
    """An assistant's turn that ends with this text, and that has a call for each result."""
    if not results:
        return {"role": "assistant", "content": text}
    calls = [
        {"id": result.get("tool_call_id", "call00000")}
        | Call(result.get("name", "tool"), {"text": text}).written
        for result in results
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}
