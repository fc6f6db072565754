"""Other tools' names for a row's columns: OpenAI's, LLaMA-Factory's and ms-swift's."""

from ray_rlhf.data.cells import Cells

_RENAMED = {
    "chosen_messages": "chosen",
    "rejected_messages": "rejected",
    "preferred_output": "chosen",
    "non_preferred_output": "rejected",
    "rejected_response": "rejected",
    "query": "question",
}
_PROMPTS = ("prompt", "question", "instruction", "messages", "conversations")
NAMES = frozenset(_RENAMED)


def add_aliases(cells: Cells) -> None:
    """Give the row our columns for theirs. A column that it has already is never replaced."""
    if NAMES.isdisjoint(cells.values):
        return
    for theirs, ours in _RENAMED.items():
        taken = _PROMPTS if ours == "question" else (ours,)
        if cells.has(theirs) and not any(map(cells.has, taken)):
            cells.alias(ours, cells.values[theirs], theirs)
    request = cells.structure("input") if cells.has("preferred_output") else None
    if isinstance(request, dict):  # OpenAI's holds the messages and the tools
        cells.alias("input", request.get("messages"), "input")
        cells.alias("tools", request.get("tools"), "input")
    if cells.has("rejected") and not cells.has("chosen"):  # ms-swift's answer is the chosen one
        if cells.has("response"):
            cells.alias("chosen", cells.values["response"], "response")
        elif cells.has("messages") and (turns := cells.messages("messages")):
            cells.alias("messages", turns[:-1], "messages")
            whole = cells.has("rejected_messages") and len(cells.messages("rejected")) > 1
            cells.alias("chosen", turns if whole else turns[-1:], "messages")
