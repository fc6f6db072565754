"""An MCP tool's result, as text for the policy."""

import base64
import json
from contextlib import suppress
from typing import Any


def result_text(result: Any) -> str:
    """Structured content is shown only if there is no text, which otherwise repeats it."""
    blocks = [block for block in result.content if _is_for_the_model(block)]
    lines = [_block_text(block) for block in blocks]
    has_text = any(block.type == "text" and block.text for block in blocks)
    if result.structured_content is not None and not has_text:
        lines.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(filter(None, lines))


def _is_for_the_model(block: Any) -> bool:
    audience = block.annotations and block.annotations.audience
    return not audience or "assistant" in audience


def _block_text(block: Any) -> str:
    match block.type:
        case "text":
            return block.text
        case "resource":
            return _resource_text(block.resource)
        case "resource_link":
            return _label("link", block.uri, block.name, block.mime_type, block.description)
        case _:  # an image or audio
            return _label(block.type, block.mime_type, _size(block.data))


def _resource_text(resource: Any) -> str:
    text = getattr(resource, "text", None)
    if text is None and (resource.mime_type or "").startswith(("text/", "application/json")):
        with suppress(ValueError):
            text = base64.b64decode(resource.blob).decode()
    if text is None:
        return _label("resource", resource.uri, resource.mime_type, _size(resource.blob))
    return f"{_label('resource', resource.uri)}\n{text}"


def _label(kind: str, *details: object) -> str:
    return f"[{kind}: {', '.join(str(detail) for detail in details if detail)}]"


def _size(encoded: str) -> str:
    return f"{len(encoded.rstrip('=')) * 3 // 4} bytes"
