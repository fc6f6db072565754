"""Check the loss masks under every text template that the installed `trl` package ships."""

import copy
import re
import sys
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter

import jinja2
import transformers as hf

from ray_rlhf import DataSettings
from ray_rlhf.core.errors import Dropped
from ray_rlhf.data.encoding import Encoder
from ray_rlhf.data.files import SourceRow
from ray_rlhf.data.formats import read_item

PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
SCHEMA = {
    "name": "tide_times",
    "description": "Tides.",
    "parameters": PORT | {"required": ["port"]},
}
SYSTEM = {"role": "system", "content": "SYSTEM words"}
RESULT = {"role": "tool", "tool_call_id": "call00001", "name": "tide_times", "content": "RESULT 6"}
MARKUP = r"<[|\uff5c][^<>\s]*>|<[^<>\s]*\|>|<\w+_of_\w+>|\[/?[A-Z_]+\]|\u3008\|[^\u3009]*\u3009"
MARKUP += r"|</?(?:think|tool_call|assistant|user)>"
HEADERS = r"<\|im_start\|>|<start_of_turn>|<\|start_header_id\|>|<\uff5cUser\uff5c>|\[INST\]"


def exchange(word, reasoning=None):
    answer = {"role": "assistant", "content": f"ANSWER {word}"}
    if reasoning == "inline":
        answer["content"] = f"<think>\nREASON {word}\n</think>\n\nANSWER {word}"
    if reasoning == "apart":
        answer["reasoning_content"] = f"REASON {word}"
    return [{"role": "user", "content": f"USER {word}"}, answer]


def conversations(arguments):
    function = {"name": "tide_times", "arguments": arguments}
    calls = [{"id": "call00001", "type": "function", "function": function}]
    call = {"role": "assistant", "content": "", "tool_calls": calls}
    (asked, answer), reasoned = exchange("one"), exchange("one", "apart")[1]
    reasoned_call = call | {"reasoning_content": "REASON zero"}
    return {
        "plain": [asked, answer],
        "system": [SYSTEM, asked, answer],
        "four exchanges": [SYSTEM, *(turn for word in "abcd" for turn in exchange(word))],
        "tool call": [SYSTEM, asked, call],
        "tool result": [asked, call, RESULT, answer],
        "tools and reasoning": [asked, reasoned_call, RESULT, reasoned, *exchange("two", "apart")],
        "inline reasoning": exchange("one", "inline"),
        "reasoning key": [asked, reasoned],
        "reasoning twice": exchange("one", "inline") + exchange("two", "inline"),
    }


def tools(case):
    return [{"type": "function", "function": SCHEMA}] if "tool" in case else None


def plain_rendering(tokenizer, case):
    """What transformers renders, with a call's arguments in whichever form the template takes."""
    for arguments in {"port": "Oban"}, '{"port": "Oban"}':
        with suppress(jinja2.TemplateError, TypeError, ValueError):
            turns = conversations(arguments)[case]
            return tokenizer.apply_chat_template(turns, tools=tools(case), tokenize=False)
    return None


def outcome(tokenizer, encoder, case, expected):
    if expected is None:
        return "transformers refuses it"
    turns = conversations('{"port": "Oban"}')[case]
    row = SourceRow(case, {"messages": turns, "tools": tools(case)})
    item = read_item(row, DataSettings(), "responses")
    if tools(case) and "Oban" not in expected:
        named = any("tool calls" in one for one in encoder.omissions(item, item.replies[0]))
        with suppress(Dropped):
            if not named and encoder.exchange(item, item.replies[0]):
                return "WRONG: a hidden call is not named"
        return "dropped and named, as the template shows no calls"
    tokens = encoder.exchange(item, item.replies[0])
    supervised = [tokens.ids[start:end] for start, end in tokens.spans]
    inside = {at for start, end in tokens.spans for at in range(start, end)}
    context = tokenizer.decode([one for at, one in enumerate(tokens.ids) if at not in inside])
    texts, whole = [tokenizer.decode(ids) for ids in supervised], tokenizer.decode(tokens.ids)
    loss, answers = "".join(texts), sum(turn["role"] == "assistant" for turn in turns)
    last = [tokenizer.encode(text.rstrip(), add_special_tokens=False)[-1] for text in texts]
    faults = {
        "another's text is in the loss": re.search(f"USER|SYSTEM|RESULT|Tides|{HEADERS}", loss),
        "a turn's text is not in the loss": re.search("ANSWER|REASON|Oban", context),
        "text that the template shows is lost": any(
            one not in loss for one in re.findall(r"(?:ANSWER|REASON) \w+|Oban", expected)
        ),
        "the arguments are quoted twice": '\\"port' in loss or "{'port" in loss,
        "a think tag is open or doubled": whole.count("<think>") > whole.count("</think>")
        or any(text.count("</think>") > 1 for text in texts),
        "a turn is missing": len(texts) < answers,
        "an end token is missing": len(texts) == answers
        and not set(last) <= set(tokenizer.added_tokens_decoder),
    }
    return next((f"WRONG: {name}" for name, found in faults.items() if found), "right")


def long_conversation_seconds(encoder):
    turns = [turn for number in range(100) for turn in exchange(f"number {number}")]
    began = perf_counter()
    item = read_item(SourceRow("long", {"messages": turns}), DataSettings(), "responses")
    encoder.exchange(item, item.replies[0])
    return perf_counter() - began


def main():
    folder = Path(find_spec("trl").origin).with_name("chat_templates")
    base = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    counts, seconds = Counter(), {}
    for path in sorted(folder.glob("*.jinja")):
        if re.match("idefics|llava|smolvlm", path.name):  # these take only lists of parts
            continue
        tokenizer = copy.deepcopy(base)
        tokenizer.chat_template, tokenizer.model_max_length = path.read_text("utf-8"), sys.maxsize
        expected = {case: plain_rendering(tokenizer, case) for case in conversations(None)}
        markup = re.findall(MARKUP, " ".join(filter(None, expected.values())))
        tokenizer.add_tokens(sorted(set(markup)), special_tokens=True)
        encoder = Encoder(tokenizer, DataSettings())
        for case, text in expected.items():
            counts[found := outcome(tokenizer, encoder, case, text)] += 1
            if found.startswith("WRONG"):
                print(f"{path.stem}, {case}: {found}")
        seconds[path.stem] = long_conversation_seconds(encoder)
    print(f"{len(seconds)} templates:", dict(counts))
    slowest = sorted(seconds, key=seconds.get)[-3:]
    print("200 turns, the slowest:", {name: round(seconds[name], 2) for name in slowest})


if __name__ == "__main__":
    main()
