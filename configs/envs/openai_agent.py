"""An agent on the OpenAI client. It knows nothing of training."""

import json

from calculator import calculator
from openai import OpenAI

EXPRESSION = {"type": "string", "description": "Numbers with + - * / and brackets."}
CALCULATOR = {
    "name": "calculator",
    "description": "Evaluate arithmetic.",
    "parameters": {
        "type": "object",
        "properties": {"expression": EXPRESSION},
        "required": ["expression"],
    },
}
client = OpenAI()


def solve(prompt: str) -> str:
    messages = [{"role": "user", "content": prompt}]
    for _ in range(3):
        completion = client.chat.completions.create(
            model="policy", messages=messages, tools=[{"type": "function", "function": CALCULATOR}]
        )
        messages.append(reply := completion.choices[0].message)
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": run(call)})
    return reply.content or ""


def run(call) -> str:
    try:
        return calculator(**json.loads(call.function.arguments))
    except Exception as error:
        return f"Error: {type(error).__name__}: {error}"
