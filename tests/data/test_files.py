import csv
import gzip
import io
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from ray_rlhf import InputError
from ray_rlhf.data.files import read_file
from tests import kit, tiny

ROWS = [
    {"prompt": "NA", "completion": "007"},
    {"prompt": "null", "completion": "1.50"},
    {"prompt": 'a, b; "c"\td', "completion": "two\nlines é🙂"},
    {"prompt": "=1+1", "completion": "true"},
]
CAPITALS = [{name.title(): cell for name, cell in row.items()} for row in ROWS]
MIXED = [row | {"id": other} for row, other in zip(ROWS, (1, "x", None, [2.5]), strict=True)]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, delimiter=","):
    file = io.StringIO()
    writer = csv.DictWriter(file, rows[0], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


SAVED = {
    "a.jsonl": lines(ROWS),
    "a.json": json.dumps(ROWS, indent=2),
    "a.csv": table(ROWS),
    "a.tsv": table(ROWS, "\t"),
    "a.parquet": parquet(ROWS),
    "a.jsonl.gz": gzip.compress(lines(ROWS).encode()),
    "a.csv.gz": gzip.compress(table(ROWS).encode("utf-8-sig")),
    "a.parquet.gz": gzip.compress(parquet(ROWS)),
    "lines.json": lines(ROWS),
    "A.CSV": table(ROWS),
    "mark.jsonl": "\ufeff" + lines(ROWS),
    "mark.json": "\ufeff" + json.dumps(ROWS),
    "mark.csv": "\ufeff" + table(ROWS),
    "wide.tsv": table(ROWS, "\t").encode("utf-16"),
    "crlf.jsonl": lines(ROWS).replace("\n", "\r\n"),
    "crlf.csv": table(ROWS).replace("\n", "\r\n"),
    "semicolons.csv": table(ROWS, ";"),
    "spaces.csv": table(ROWS).replace(",", ", ").replace(",  ", ", "),
    "excel.csv": "sep=;\n" + table(ROWS, ";"),
    "capitals.csv": table(CAPITALS),
    "capitals.jsonl": lines(CAPITALS),
    "capitals.parquet": parquet(CAPITALS),
    "blanks.csv": "\n" + table(ROWS).replace("null", ",\n\nnull") + ",\n",
    "blanks.jsonl": "\n" + lines(ROWS).replace("\n", "\n \n"),
    "a [v2] (1).csv": table(ROWS),
    "mixed.jsonl": lines(MIXED),
    "mixed.csv": table(MIXED),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_same_rows_give_the_same_tokens_however_they_were_saved(build, tmp_path, name):
    content = SAVED[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    tokenizer = tiny.chat_tokenizer()
    expected = [tokenizer.apply_chat_template(kit.chat(*row.values())).input_ids for row in ROWS]
    assert [example.sequences[0].ids for example in build(tmp_path / name).train] == expected


@pytest.mark.parametrize("seed", range(12))
def test_any_text_survives(tmp_path, seed):
    rng = random.Random(seed)
    alphabet = 'ab ",;\\\n\t\u2028\x85é🙂'
    rows = [{name: name + "".join(rng.choices(alphabet, k=8)) for name in "xy"} for _ in range(5)]
    end, encoding = rng.choice(["\n", "\r\n", "\r"]), ["utf-8", "utf-8-sig", "utf-16"][seed % 3]
    for name, text in (("a.jsonl", lines(rows)), ("a.csv", table(rows, rng.choice(",;\t")))):
        (tmp_path / name).write_bytes(text.replace("\n", end).encode(encoding))
        assert [row.values for row in read_file(tmp_path / name, True)] == rows


@pytest.mark.parametrize("key", ["items", "examples", "data"])
def test_only_a_files_sole_value_is_unwrapped(tmp_path, key):
    rows = [{"article": "a", key: ["x", "y"]}, {"article": "b", key: []}]
    (tmp_path / "a.jsonl").write_text(lines(rows))
    assert [row.values for row in read_file(tmp_path / "a.jsonl", True)] == rows
    (tmp_path / "a.jsonl").write_text(lines([{key: ROWS}]) + "\n")
    assert [row.values for row in read_file(tmp_path / "a.jsonl", True)] == ROWS


def test_tabs_without_quoting_keep_their_quotes(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tcompletion\n"Up" is good\t"so\n')
    (row,) = read_file(tmp_path / "a.tsv", True)
    assert row.values == {"prompt": '"Up" is good', "completion": '"so'}


def test_two_stray_quotes_do_not_join_rows_of_tabs(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tn\n"open\t1\nplain\t2\n6 feet 2"\t3\n')
    assert [row.values["n"] for row in read_file(tmp_path / "a.tsv", True)] == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("name", "write", "text"),
    [("a.csv", table, '[{"from": "Paris"}]'), ("a.jsonl", lines, json.dumps(kit.chat("hi")))],
)
def test_a_response_may_be_json_text(build, tmp_path, name, write, text):
    (tmp_path / name).write_text(write([{"prompt": "q", "completion": text}]))
    (tokens,) = build(tmp_path / name).train[0].sequences
    assert tiny.chat_tokenizer().decode(tokens.scored) == f"{text}<end>"


@pytest.mark.parametrize("write", [json.dumps, str])
def test_a_table_may_hold_messages(build, tmp_path, write):
    messages = kit.chat("it's", 'a "b"')
    (tmp_path / "a.csv").write_text(table([{"messages": write(messages)}]))
    assert list(build(tmp_path / "a.csv").train) == list(build([{"messages": messages}]).train)


def test_a_text_file_is_a_prompt_a_line_or_else_a_document(build, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"one\r\n\r\ntwo\r\n")
    assert [prompt.text for prompt in build(tmp_path / "a.txt", "ppo").train] == ["one", "two"]
    ((tokens,),) = [example.sequences for example in build(tmp_path / "a.txt").train]
    assert kit.marked(tiny.chat_tokenizer(), tokens) == "<start>«one\n\ntwo\n<end>»"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"\n \n", " is empty"),
        ("a.csv", b"prompt\n", " is empty"),
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": ', ", line 3: not JSON"),
        ("a.json", b'[\n{"prompt": "a"},\n{"prompt" "b"}]', ", line 3: not JSON"),
        ("a.json", b'[{"prompt": "a"}, 3]', ", row 2: not a JSON object"),
        ("a.jsonl", '{"prompt": "é"}'.encode("cp1252"), ", line 1: not UTF-8"),
        ("a.csv", b'prompt,n\n"a\nb",1\nc,d,e\n', ", line 4: 3 cells under a header of 2"),
        ("a.csv", b'prompt,n\n"a,1\nb,2\n', ", line 2: a double quote is unclosed"),
        ("a.csv", b"prompt,prompt\na,b\n", ", line 1: two columns are named 'prompt'"),
        ("a.csv", "prompt\na\né".encode("cp1252"), ", line 3: not UTF-8"),
        ("a.parquet", b"prompt", " as Parquet"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "a"}', mtime=0)[:-9], ": Compressed file ended"),
        ("a.xlsx", b"PK", " is of no known type"),
    ],
)
def test_a_bad_file_is_named(build, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name + message):
        build(tmp_path / name, "ppo")
