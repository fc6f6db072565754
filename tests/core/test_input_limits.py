"""Each input limit refuses by name. Sizes are lowered here, and not in benchmarks/limits.py."""

import gzip
import io
import json
import random
from functools import reduce
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ray_rlhf import DataSettings, InputError, load_config
from ray_rlhf.config.documents import to_yaml
from ray_rlhf.config.loading import STORED_HEADER
from ray_rlhf.convert.draft import read_theirs
from ray_rlhf.core import input_limits
from ray_rlhf.core.errors import RewardError
from ray_rlhf.core.input_limits import (
    CONFIG_SIZE,
    CONFIG_VALUES,
    DOCUMENT_SIZE,
    NESTING,
    OBSERVATION,
    PARQUET_PAGE,
    PYTHON_TOKENS,
    ROW_SIZE,
    ROW_TEXT,
    SCORE,
    VALUES,
    Limit,
)
from ray_rlhf.core.records import Response
from ray_rlhf.data import json_stream
from ray_rlhf.data.files import SourceRow, read_file
from ray_rlhf.data.formats import read_item
from ray_rlhf.data.rows import Rows, given_rows
from ray_rlhf.envs import forms
from ray_rlhf.rewards.code_tests import read_tests
from ray_rlhf.rewards.gold import gold_answers
from ray_rlhf.rewards.outcomes import summed
from ray_rlhf.rewards.scorer import Scorer
from ray_rlhf.sweeps.settings import load_sweep
from ray_rlhf.text.replies import parse_reply
from tests import kit

LEAST = {"model": {"name": "a/b"}, "algorithm": {"name": "grpo"}}
LONG, MANY = "x" * 200_000, [0] * 11_000
DEPTHS = pytest.mark.parametrize("depth", [101, 900, 10_000])


@pytest.fixture
def lowered(monkeypatch):
    sizes = {ROW_SIZE: 100_000, ROW_TEXT: 50_000, DOCUMENT_SIZE: 100_000, PARQUET_PAGE: 500_000}
    sizes |= {VALUES: 10_000, PYTHON_TOKENS: 1_000, CONFIG_VALUES: 200, CONFIG_SIZE: 10_000}
    for limit, most in sizes.items():
        monkeypatch.setitem(vars(limit), "most", most)


def refused(limit, kind=InputError):
    return pytest.raises(kind, match=f"is over {limit}")


def brackets(depth):
    return "[" * depth + "]" * depth


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), 0)


def parquet(rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), **options)
    return file.getvalue()


def saved(folder, name, content):
    content = content.encode() if isinstance(content, str) else content
    (path := folder / name).write_bytes(gzip.compress(content) if ".gz" in name else content)
    return path


def rows_of(path, by_line=True):
    return [row.values for row in Rows("rows", lambda: read_file(path, by_line))]


def item_of(row, learns_from="responses"):
    return read_item(SourceRow("row 1", row), DataSettings(), learns_from)


def test_the_manual_lists_every_limit():
    page = (Path(__file__).parents[2] / "docs/troubleshooting.md").read_text()
    for limit in vars(input_limits).values():
        assert not isinstance(limit, Limit) or f"| {limit.most:,} {limit.unit} |" in page


@pytest.mark.parametrize("load", [load_config, load_sweep, read_theirs])
@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (f"# {LONG}", CONFIG_SIZE),
        (f"a: &a {LONG[:3000]}\nb: [*a, *a, *a]", CONFIG_SIZE),
        (f"? {LONG[:3000]}\n: [1, 2, 3]", CONFIG_SIZE),
        (f"a: {MANY[:300]}", CONFIG_VALUES),
        (f"a: &a {MANY[:50]}\nb: [*a, *a, *a, *a]", CONFIG_VALUES),
        (f"a: {brackets(120)}", NESTING),
    ],
    ids=range(6),
)
def test_a_config(lowered, tmp_path, load, text, limit):
    with refused(limit):
        load(saved(tmp_path, "a.yaml", text))


def test_overrides_and_settings_from_python(lowered):
    for override, limit in [
        (f"data.system_prompt={LONG}", CONFIG_SIZE),
        (f"rollout.stop={MANY[:300]}", CONFIG_VALUES),
        (f"rollout.stop={brackets(120)}", NESTING),
        ("a." * 2000 + "a=1", NESTING),
    ]:
        with refused(limit):
            load_config(LEAST, [override])
    with refused(NESTING):
        load_config(LEAST | {"env": {"args": nested(10_000)}})


def test_a_stored_run_opens_however_large_its_settings_were(lowered, tmp_path):
    settings = LEAST | {"rollout": {"stop": [f"word {n}" for n in range(1200)]}}
    path = saved(tmp_path, "config.yaml", STORED_HEADER + to_yaml(settings))
    assert len(load_config(path).rollout.stop) == 1200


SMALL, PAD = {"prompt": "a"}, [{"prompt": "a", "more": None}] * 300
FILES = [
    ("a.jsonl", json.dumps({"prompt": LONG}), ROW_SIZE),
    ("a.jsonl", json.dumps({"other": LONG}), ROW_SIZE),
    ("a.jsonl", "{}\n" + json.dumps({"prompt": LONG}), ROW_SIZE),
    ("a.jsonl", json.dumps({"more": MANY}), VALUES),
    ("a.jsonl", "{}\n" + json.dumps({"more": MANY}), VALUES),
    ("a.jsonl", json.dumps({"data": ["a"] * 11_000} | SMALL), VALUES),
    ("a.json", json.dumps([SMALL, {"prompt": LONG}], indent=1), ROW_SIZE),
    ("a.json", json.dumps({"data": [SMALL, {"prompt": LONG}]}), ROW_SIZE),
    ("a.json", json.dumps([SMALL, {"more": MANY}]), VALUES),
    ("a.csv", LONG, ROW_SIZE),
    ("a.csv", 'prompt\n"' + "a line of the same cell\n" * 5000 + '"', ROW_SIZE),
    ("a.tsv", "prompt\n" + "a\t" * 11_000, VALUES),
    ("a.txt", f"a\n{LONG}", ROW_SIZE),
    ("a.parquet", parquet([{"prompt": LONG}]), ROW_SIZE),
    ("a.parquet", parquet([*PAD, {"prompt": LONG}]), ROW_SIZE),
    ("a.parquet", parquet([*PAD, {"prompt": LONG * 3}], compression="zstd"), PARQUET_PAGE),
    ("a.parquet", parquet([*PAD, {"more": [{"text": LONG[:1000]}] * 200}]), ROW_SIZE),
    ("a.parquet", parquet([*PAD, {"more": MANY}]), VALUES),
    ("a.parquet", parquet([*PAD, {"more": MANY * 9}], data_page_version="2.0"), PARQUET_PAGE),
]


@pytest.mark.parametrize("compressed", ["", ".gz"])
@pytest.mark.parametrize(("name", "content", "limit"), FILES, ids=range(len(FILES)))
def test_a_large_row(lowered, tmp_path, name, content, limit, compressed):
    with refused(limit):
        rows_of(saved(tmp_path, name + compressed, content))


def test_a_large_document_and_too_much_text(lowered, tmp_path):
    with refused(DOCUMENT_SIZE):
        rows_of(saved(tmp_path, "a.md.gz", LONG), by_line=False)
    with refused(ROW_TEXT):
        item_of({"prompt": LONG[:30_000], "completion": LONG[:30_000]})
    with refused(ROW_TEXT):
        item_of({"prompt": "a", "tools": [{"name": "f", "description": LONG}]}, "prompts")


def test_a_file_may_be_far_larger_than_a_row(lowered, tmp_path):
    rows = [{"prompt": f"{n} {LONG[: n % 7 * 300]}", "more": [n] * 20} for n in range(700)]
    for name, content in {
        "a.json": json.dumps(rows),
        "b.json": json.dumps({"version": 2, "data": rows, "items": [1]}, indent=1),
        "a.parquet": parquet(rows, data_page_size=10_000, write_batch_size=8, use_dictionary=False),
    }.items():
        assert rows_of(saved(tmp_path, name, content)) == rows


def test_a_row_of_a_million_tokens_is_read(tmp_path):
    row = {"prompt": "word, " * 10**6, "completion": "a"}
    table = f'prompt,completion\n"{row["prompt"]}",a'
    for name, content in (
        ("a.json", json.dumps([row])),
        ("a.csv", table),
        ("a.parquet", parquet([row])),
    ):
        (read,) = rows_of(saved(tmp_path, name, content))
        assert item_of(read).prompt == row["prompt"]


@pytest.mark.parametrize("seed", range(10))
def test_a_document_reads_the_same_wherever_its_windows_end(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(json_stream, "_WINDOW", rng.randint(17, 40))
    values = [None, True, -1.5e-7, 10**30, float("-inf"), 'é🙂"\\\n],', "", [], {"a": [{}]}]
    rows = [{"a": rng.choices(values, k=rng.randrange(30))} for _ in range(40)]
    text = json.dumps(rows, indent=rng.choice([None, 2]), ensure_ascii=seed % 2)
    assert rows_of(saved(tmp_path, "a.json", text)) == rows
    broken = text[: rng.randrange(len(text))]
    with pytest.raises(InputError, match=rf"line {broken.count(chr(10)) + 1}: not JSON"):
        rows_of(saved(tmp_path, "a.json", broken))


@DEPTHS
def test_a_deep_row(tmp_path, depth):
    row = f'{{"prompt": "a", "more": {brackets(depth)}}}'
    for name, text in ("a.jsonl", row), ("b.jsonl", f"{{}}\n{row}"), ("a.json", f"[{row}]"):
        with refused(NESTING):
            rows_of(saved(tmp_path, name, text))
    for data in [{"more": nested(depth)}], pd.DataFrame({"more": [nested(depth), None]}):
        with refused(NESTING):
            list(given_rows(data, "data"))


@DEPTHS
def test_a_deep_cell(depth):
    deep = brackets(depth)
    call = {"name": "f", "arguments": f'{{"a": {deep}}}'}
    for row in [
        {"messages": deep},
        {"prompt": f"[{{'role': 'user', 'content': {deep}}}]", "completion": "a"},
        {"messages": [*kit.chat("a"), {"role": "assistant", "tool_calls": [call]}]},
        {"messages": kit.chat("a", "b"), "tools": [deep]},
    ]:
        with refused(NESTING):
            item_of(row)
    for read, cell in (read_tests, deep), (gold_answers, f"['a', {deep}]"):
        with refused(NESTING):
            read(cell)
    assert item_of({"prompt": deep}, "prompts").prompt == deep


def test_too_much_python_in_a_cell(lowered):
    with refused(PYTHON_TOKENS):
        item_of({"messages": repr(kit.chat(*"a" * 200))})
    with refused(PYTHON_TOKENS):
        read_tests("assert f(1) == 1\n" * 200)
    with refused(NESTING):
        read_tests("assert f(1) == " + "-" * 900 + "1")


@DEPTHS
def test_a_deep_reply_is_a_malformed_call_and_a_deep_result_an_error(depth):
    text = f'<tool_call>{{"name": "f", "arguments": {{"a": {brackets(depth)}}}}}</tool_call>'
    (call,) = parse_reply(Response([], [], text, True), []).calls
    assert str(NESTING) in call.fault
    with refused(NESTING):
        forms.as_text(nested(depth))
    with refused(NESTING):
        forms.read_step(([{"role": "user", "content": "", "tool_calls": nested(depth)}], 0, False))


def test_a_long_observation_loses_its_middle_and_a_long_prompt_is_refused(lowered):
    seen = forms.read_step((f"start{LONG * 30}end", 0, False)).observation
    assert len(seen) <= OBSERVATION.most and str(OBSERVATION) in seen
    assert seen.startswith("start") and seen.endswith("end")
    with refused(ROW_TEXT):
        forms.read_reset(LONG)


@pytest.mark.parametrize(("score", "weight"), [("1e308", 1), ("[1e308] * 2", 1), ("-1.0", 1e300)])
def test_a_huge_score(tmp_path, score, weight):
    code = saved(tmp_path, "huge.py", f"def score(completions): return [{score}]")
    reward = {"type": "function", "path": f"{code}:score", "weight": weight}
    with refused(SCORE, RewardError):
        Scorer(kit.settings(rewards=[reward])).score([kit.sample(text="a")], 1, False)


def test_a_huge_score_from_an_environment_or_a_row():
    with refused(SCORE, RewardError):
        summed(kit.settings(env={"path": "a.py:A"}), {"env": [1.0, -1e308]}, 2)
    with refused(SCORE):
        item_of({"prompt": "a", "response": "b", "reward": 1e308}, "scores")
