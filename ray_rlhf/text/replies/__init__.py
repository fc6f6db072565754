"""The one parser of the policy's replies, for episodes and rewards alike."""

from ray_rlhf.text.replies.parser import (
    Reply,
    opens_reasoning,
    parse_reply,
    split_reasoning,
    turn_text,
)
from ray_rlhf.text.replies.tool_calls import Call, Schemas

__all__ = [
    "Call",
    "Reply",
    "Schemas",
    "opens_reasoning",
    "parse_reply",
    "split_reasoning",
    "turn_text",
]
