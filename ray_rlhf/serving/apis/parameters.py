"""The parameters that the three APIs share."""

from dataclasses import replace
from typing import Any

from ray_rlhf.core.input_limits import CHOICES, STOP_LENGTH, STOP_STRINGS
from ray_rlhf.core.records import Messages
from ray_rlhf.serving.apis.fields import Fields
from ray_rlhf.serving.calls import ModelCall

MOST_LOGPROBS = 20

# These concern billing, caching and records at OpenAI, and change nothing in a reply.
INERT = frozenset(
    {
        "metadata",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)
NEUTRAL: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "logit_bias": {},
}

# A template's variables travel as keyword arguments, so these would set an option of a function
# on the way to it. A test compares them with those functions' signatures.
_RENDERING_OPTIONS = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversation",
        "conversations",
        "documents",
        "max_length",
        "messages",
        "padding",
        "return_assistant_tokens_mask",
        "return_dict",
        "return_tensors",
        "sanitize_control_tokens",
        "self",
        "tags",
        "tokenize",
        "tokenizer",
        "tokenizer_kwargs",
        "tools",
        "truncation",
        "turns",
    }
)


def read_calls(
    body: Fields, prompts: list[Messages] | list[str | tuple[int, ...]], n: int, **given: Any
) -> list[ModelCall]:
    """`n` calls for each prompt. `given` has the fields that each API spells in its own way."""
    if len(prompts) * n > CHOICES.most:
        raise body.invalid("n" if n > 1 else "prompt", f"takes the request over {CHOICES}")
    top_p, top_k = body.number("top_p", 0, 1), body.integer("top_k", -1)
    if top_p == 0:  # only the likeliest token is left
        top_p, top_k = 1.0, 1
    call = ModelCall(
        body.required("model", str),
        "",
        temperature=body.number("temperature", 0, 2),
        top_p=top_p,
        top_k=0 if top_k == -1 else top_k,
        stop=_stop(body),
        stream=bool(body.optional("stream", bool)),
        **given,
    )
    seed = body.integer("seed", -(2**63), 2**64 - 1)
    return [
        replace(
            call, prompt=prompts[index // n], seed=None if seed is None else (seed % 2**64, index)
        )
        for index in range(len(prompts) * n)
    ]


def read_include_usage(body: Fields) -> bool:
    options = body.nested("stream_options")
    include = options.optional("include_usage", bool)
    options.finish({"include_obfuscation"})
    return bool(include)


def read_verbosity(fields: Fields) -> None:
    """The Agents SDK asks for `low` by default, so that has to pass, though it does nothing."""
    fields.one_of("verbosity", ("medium", "low"), "medium")


def read_reasoning_effort(fields: Fields, name: str) -> dict[str, Any]:
    """The template's variables for it. Templates agree only on how to turn reasoning off."""
    if name not in fields.left:
        return {}
    fields.one_of(name, ("none",))
    return {"enable_thinking": False}


def read_template_arguments(body: Fields, defaults: dict[str, Any]) -> dict[str, Any]:
    """The template's variables, with the tools that the model is shown."""
    arguments = defaults | (body.optional("chat_template_kwargs", dict) or {})
    for name in arguments:
        if name in _RENDERING_OPTIONS:
            raise body.invalid(f"chat_template_kwargs.{name}", "is not a variable of a template")
    tools = [_tool(tool) for tool in body.each("tools")]
    if body.one_of("tool_choice", ("auto", "none"), "auto") == "auto" and tools:
        arguments["tools"] = tools
    return arguments


def _tool(tool: Fields) -> dict[str, Any]:
    """Chat Completions nests the function in the tool, and Responses does not."""
    tool.one_of("type", ("function",))
    function = tool.nested("function") if "function" in tool.left else tool
    schema = {
        "name": function.required("name", str),
        "description": function.optional("description", str) or "",
        "parameters": function.optional("parameters", dict) or {"type": "object", "properties": {}},
    }
    if not schema["name"]:
        raise function.invalid("name", "must not be empty")
    for fields in (function, tool):
        fields.finish({"strict"}, {"defer_loading": False, "allowed_callers": ["direct"]})
    return {"type": "function", "function": schema}


def _stop(body: Fields) -> tuple[str, ...]:
    given = body.optional("stop", str, list)
    stop = (given,) if isinstance(given, str) else tuple(given or ())
    if len(stop) > STOP_STRINGS.most:
        raise body.invalid("stop", f"is over {STOP_STRINGS}")
    if not all(isinstance(text, str) and text for text in stop):
        raise body.invalid("stop", "must have only strings that are not empty")
    if any(len(text) > STOP_LENGTH.most for text in stop):
        raise body.invalid("stop", f"is over {STOP_LENGTH}")
    return stop
