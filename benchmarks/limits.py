"""Give ray-rlhf an input past each limit, and measure how long and how much memory refusing takes.

Memory is the peak above that of a command whose config is missing. This exits with 1 if a refusal
takes 10 seconds or 1 GiB, or does not name its limit.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter

GB = 10**9
DEEP = "[" * 10_000 + "]" * 10_000
CONFIG = "model: {name: a/b}\nalgorithm: {name: sft}\nrewards: [{type: math}]\n"
ALIASES = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(9))
ROW = '{"prompt": "q", "completion": "a", "answer": "1"'


def text(start, middle="", size=0, end=""):
    """Writes `middle` again and again, to `size` characters."""

    def write(path):
        opened = partial(gzip.open, compresslevel=1) if path.suffix == ".gz" else open
        with opened(path, "wt", encoding="utf-8") as file:
            file.write(start)
            for _ in range(size // 10**6):
                file.write(middle * (10**6 // len(middle)))
            file.write(end)

    return write


def parquet(cell, others=0, **options):
    """Writes one row with this cell, after some ordinary ones."""

    def write(path):
        import pyarrow as pa
        import pyarrow.parquet as pq

        last = pa.array([cell()])
        more = pa.concat_arrays([pa.nulls(others, last.type), last])
        ordinary = {name: ["1"] * (others + 1) for name in ("prompt", "completion", "answer")}
        pq.write_table(pa.table(ordinary | {"more": more}), path, **options)

    return write


def cell(**columns):
    return lambda path: path.write_text(json.dumps(json.loads(ROW + "}") | columns))


TRAIN, SWEEP, CONVERT = ["train", "{}"], ["sweep", "{}"], ["convert", "{}"]
SCORE = ["score", "config.yaml", "data.train={}"]
SFT = ["train", "config.yaml", "data.train={}"]
CODE = [*SCORE, "rewards=[{type: code}]"]
REWARD = ["score", "config.yaml", "data.train=row.jsonl", "rewards=[{type: code, weight: 1e308}]"]
CALL = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": DEEP}]}
# What is wrong: the command, the file's name, and what writes it.
INPUTS = {
    "YAML with nested aliases": (TRAIN, "a.yaml", text(ALIASES)),
    "the same, as a sweep": (SWEEP, "a.yaml", text(ALIASES)),
    "the same, to `convert`": (CONVERT, "a.yaml", text(ALIASES)),
    "YAML 10,000 deep": (TRAIN, "a.yaml", text(f"a: {DEEP}")),
    "YAML with 400,000 values": (TRAIN, "a.yaml", text("a: [" + "1," * 400_000 + "]")),
    "a long text, aliased": (
        TRAIN,
        "a.yaml",
        text(f"a: &a {'x' * 900_000}\nb: [{'*a,' * 19_000}]"),
    ),
    "a config of 1 GB": (TRAIN, "a.yaml", text("a: ", "x", GB)),
    "an override 10,000 deep": ([*TRAIN, f"env.args={DEEP}"], "a.yaml", text(CONFIG)),
    "a 1 GB row, `.jsonl.gz`": (SFT, "a.jsonl.gz", text(ROW + ', "more": "', "x", GB, '"}')),
    "the same, with emoji": (SFT, "a.jsonl.gz", text('{"more": "', "🙂" + "x" * 99, GB, '"}')),
    "the same, to `score`": (SCORE, "a.jsonl.gz", text(f'{ROW}}}\n{ROW}, "b": "', "x", GB, '"}')),
    "a 1 GB row, `.json.gz`": (SFT, "a.json.gz", text('{"data": [{"text": "', "x", GB, '"}]}')),
    "a 1 GB row, `.csv.gz`": (SFT, "a.csv.gz", text('text\n"', "x" * 79 + "\n", GB, '"')),
    "a 1 GB row, `.tsv.gz`": (SFT, "a.tsv.gz", text("text\n", "x", GB)),
    "a 1 GB row, `.txt.gz`": (SFT, "a.txt.gz", text("", "x", GB)),
    "a 1 GB row, Parquet": (SFT, "a.parquet", parquet(lambda: "x" * GB, 999, compression="zstd")),
    "a 290 MB row, Parquet": (SFT, "a.parquet", parquet(lambda: "x" * 290 * 10**6, 999)),
    "1 GB of repeats, Parquet": (SFT, "a.parquet", parquet(lambda: ["x" * 10**6] * 1000, 999)),
    "a 1 GB list, Parquet": (
        SFT,
        "a.parquet",
        parquet(lambda: [f"{n:1000}" for n in range(10**6)], 999, compression="zstd"),
    ),
    "20 million lists in a row": (SFT, "a.jsonl", text('{"more": [', "[],", 60 * 10**6, "0]}")),
    "20 million cells in a row": (SFT, "a.csv", text("", "ab,", 60 * 10**6)),
    "a prompt of 60 MB": (
        SFT,
        "a.jsonl",
        text('{"completion": "a", "prompt": "', "x", 60 * 10**6, '"}'),
    ),
    "a row 10,000 deep": (SFT, "a.jsonl", text(f'{ROW}, "more": {DEEP}}}')),
    "a cell 10,000 deep": (SFT, "a.csv", text(f"messages\n{DEEP}")),
    "a call 10,000 deep": (SFT, "a.jsonl", cell(completion=[CALL])),
    "a gold answer 10,000 deep": (SCORE, "a.jsonl", cell(answer=f"['1', {DEEP}]")),
    "50 MB of tests": (
        CODE,
        "a.jsonl",
        text(ROW + ', "tests": "', "assert f()\\n", 50 * 10**6, '"}'),
    ),
    "a reward of 1e308": (REWARD, "row.jsonl", cell(tests="assert True")),
}


def measured(command, path):
    """Seconds, CPU seconds, peak GiB, and the message."""
    line = [sys.executable, "-m", "ray_rlhf", *(part.replace("{}", str(path)) for part in command)]
    began = perf_counter()
    process = subprocess.Popen(line, cwd=path.parent, stderr=subprocess.PIPE, text=True)
    with process.stderr:
        message = " ".join(process.stderr.read().split())
    used = os.wait4(process.pid, 0)[2]
    return perf_counter() - began, used.ru_utime + used.ru_stime, used.ru_maxrss / 2**20, message


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a part of the inputs' names")
    only, passed = parser.parse_args().only, True
    print("| input | seconds | CPU seconds | GiB above idle | refused by |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.yaml").write_text(CONFIG)
        idle = measured(TRAIN, Path(folder, "absent.yaml"))[2]
        for name, (command, file, write) in INPUTS.items():
            if only not in name:
                continue
            # In another process, since a child's peak memory starts at its parent's.
            writer = get_context("fork").Process(target=write, args=[path := Path(folder, file)])
            writer.start()
            writer.join()
            seconds, busy, peak, message = measured(command, path)
            above = max(peak - idle, 0)
            limit = message.partition("the limit of ")[2].partition(";")[0]
            passed &= seconds < 10 and above < 1 and bool(limit) and "Traceback" not in message
            figures = f"{seconds:.1f} | {busy:.1f} | {above:.2f}"
            print(f"| {name} | {figures} | {limit or message[-200:]} |", flush=True)
            path.unlink()
    sys.exit(not passed)


if __name__ == "__main__":
    main()
