"""Small chat templates, each with one habit of a real model's."""

from functools import cache

from tests import tiny

_CALLS = "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"
_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"


def _chat_ml(assistant, opener="", before=""):
    return (
        before + _TOOLS + "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
        "{% if m.role == 'assistant' %}"
        + assistant
        + "{% else %}{{ m.content }}<|im_end|>{% endif %}"
        "{{ '\n' }}{% endfor %}{{ '<|im_start|>assistant\n"
        + opener
        + "' if add_generation_prompt }}"
    )


_ANSWER = "{{ m.content.split('</think>')[-1].lstrip() }}" + _CALLS + "<|im_end|>"
_REASONING = (
    "{{ m.reasoning_content or (m.content.split('</think>')[0].split('<think>')[-1].strip()"
    " if '</think>' in m.content else '') }}"
)
TEMPLATES = {
    "plain": _chat_ml("{{ m.content }}" + _CALLS + "<|im_end|>"),
    # Only the last turn keeps its reasoning, and the generation prompt opens the tag.
    "thinks": _chat_ml(
        "{% if loop.last %}{{ '<think>\n' }}"
        + _REASONING
        + "{{ '\n</think>\n\n' }}{% endif %}"
        + _ANSWER,
        "<think>\n",
    ),
    "strips": _chat_ml(_ANSWER, "<think>\n"),
    "empty think": _chat_ml("<think></think>{{ m.content }}" + _CALLS + "<|im_end|>", "<think>\n"),
    "thinking key": _chat_ml("<think>{{ m.thinking }}</think>{{ m.content }}<|im_end|>"),
    "other last end": _chat_ml(
        "{{ m.content }}" + _CALLS + "{{ '<end>' if loop.last else '<|im_end|>' }}"
    ),
    "tagged": _chat_ml(
        "say:\n{% generation %}{{ m.content }}" + _CALLS + "{% endgeneration %}<|im_end|>"
    ),
    "text arguments": _chat_ml(
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}"
        "{% endfor %}<|im_end|>"
    ),
    "arguments": _chat_ml("{{ m.content }}<|im_end|>", before="{{ mood }}{{ enable_thinking }}"),
    "dated": _chat_ml("{{ m.content }}<|im_end|>", before="{{ strftime_now('%Y-%m-%d') }}"),
    # The next role's token ends a turn.
    "no end": "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}" + _CALLS + "{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}",
    # The system prompt goes with the last message, if that is a user's. An empty turn is refused.
    "moves system": "{% for m in messages if m.role != 'system' %}"
    "{{ raise_exception('empty') if not m.content and not m.tool_calls }}"
    "{% if m.role == 'assistant' %}{{ m.content }}" + _CALLS + "<end>{% else %}"
    "[{{ messages[0].content + ': ' if loop.last and messages[0].role == 'system' }}"
    "{{ m.content }}]"
    "{% endif %}{% endfor %}",
}


@cache
def tokenizer(name):
    found = tiny.tokenizer(chat_template=TEMPLATES[name])
    roles = (f"<|{word}|>" for word in ("im_start", "im_end", "user", "assistant", "tool"))
    found.add_tokens(list(roles), special_tokens=True)
    return found
