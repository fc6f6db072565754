"""Write the calculator recipe's data: `python benchmarks/word_problems.py configs/data`.

The held-out problems have the same wordings as the others, with other numbers and other things.
"""

import json
import random
import sys
from pathlib import Path

WORDINGS = [
    ("A shop had {a} {things} and got {b} more. How many does it have now?", "{a} + {b}"),
    ("One store holds {a} {things} and another holds {b}. What is the total?", "{a} + {b}"),
    ("A shop had {a} {things} and sold {b}. How many are left?", "{a} - {b}"),
    ("Of {a} {things}, {b} are broken. How many are not broken?", "{a} - {b}"),
    ("There are {c} boxes with {d} {things} in each. How many {things} are there?", "{c} * {d}"),
    ("A factory makes {d} {things} a day. How many does it make in {c} days?", "{d} * {c}"),
    ("{cd} {things} are shared equally by {c} schools. How many does each get?", "{cd} / {c}"),
    ("A crate holds {d} {things}. How many crates are needed for {cd}?", "{cd} / {d}"),
    ("A shop had {a} {things}, sold {b} and got {d} more. How many has it now?", "{a} - {b} + {d}"),
    (
        "There are {c} boxes of {d} {things}, and {b} loose ones. How many in all?",
        "{c} * {d} + {b}",
    ),
    (
        "A depot had {a} {things}. It sent out {b}, and then {d}. How many remain?",
        "{a} - {b} - {d}",
    ),
    (
        "A van brings {c} packs of {d} {things}, but {e} are lost. How many arrive?",
        "{c} * {d} - {e}",
    ),
]
SEEN = ["apples", "books", "chairs", "pens", "bottles", "tiles", "shirts", "lamps", "cups", "nails"]
HELD_OUT = ["plates", "ropes", "candles", "bricks", "hats", "clocks"]


def problem(rng, kind, things):
    ranges = {
        "a": (10_000, 99_999),
        "b": (1000, 8999),
        "c": (12, 99),
        "d": (101, 999),
        "e": (11, 99),
    }
    numbers = {name: rng.randint(*bounds) for name, bounds in ranges.items()}
    numbers |= {"cd": numbers["c"] * numbers["d"], "things": rng.choice(things)}
    text, expression = (part.format(**numbers) for part in kind)
    return text, expression, str(round(eval(expression)))


def demonstration(text, expression, answer):
    call = {"name": "calculator", "arguments": {"expression": expression}}
    messages = [
        {"role": "user", "content": text},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": call}],
        },
        {"role": "tool", "content": answer},
        {"role": "assistant", "content": f"The answer is {answer}."},
    ]
    return {"messages": messages}


def main():
    rng, folder = random.Random(0), Path(sys.argv[1])
    # GRPO learns only what is sometimes sampled, so the warm start shows division twice as often.
    shown = WORDINGS + [one for one in WORDINGS if "/" in one[1]]
    for name, kinds, things, count in (
        ("train", WORDINGS, SEEN, 360),
        ("eval", WORDINGS, HELD_OUT, 192),
        ("calls", shown, SEEN, 3 * len(shown)),
    ):
        made = [problem(rng, kinds[number % len(kinds)], things) for number in range(count)]
        rows = [
            demonstration(*one) if name == "calls" else {"prompt": one[0], "answer": one[2]}
            for one in made
        ]
        text = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / f"calculator_{name}.jsonl").write_text(text)


if __name__ == "__main__":
    main()
