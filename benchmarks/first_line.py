"""For each command: the seconds until its first line in a log, and its longest silence."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from running import write_rows

COMMANDS = {
    "plan": "plan run.yaml",
    "data": "data run.yaml",
    "score": "score run.yaml",
    "train": "train run.yaml",
    "eval": "eval runs/run",
    "generate": "generate runs/run Hello",
    "export": "export runs/run exported",
    "report": "report runs/run",
    "sweep": "sweep sweep.yaml",
    "convert": "convert trl.yaml --trainer sft",
    "recipes": "recipes",
    "doctor": "doctor",
}


def write_project(folder, model, rows):
    sums = [
        {"prompt": f"What is {n} + 7?", "completion": f"It is {n + 7}.", "answer": str(n + 7)}
        for n in range(rows + 4)
    ]
    write_rows(folder / "eval.jsonl", sums[:4])
    write_rows(folder / "train.jsonl", sums[4:])
    run = {
        "model": {"name": model, "num_layers_unfrozen": 2},
        "data": {"train": "train.jsonl", "eval": "eval.jsonl"},
        "algorithm": {"name": "grpo"},
        "rollout": {"max_new_tokens": 16, "samples_per_prompt": 4},
        "rewards": [{"type": "math"}],
        "train": {"steps": 2, "batch_size": 8},
    }
    files = {
        "run.yaml": run,
        "sweep.yaml": {"base": "run.yaml", "trials": 2, "space": {"lora.rank": {"choice": [4, 8]}}},
        "trl.yaml": {"model_name_or_path": model, "dataset_name": "trl-lib/Capybara"},
    }
    for name, settings in files.items():
        (folder / name).write_text(json.dumps(settings))


def timed_lines(arguments, folder):
    """Each line of both streams, and then the end, with the seconds since the process started."""
    command, began = [sys.executable, "-m", "ray_rlhf", *arguments.split()], time.monotonic()
    both = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=folder, text=True, **both) as process:
        lines = [(time.monotonic() - began, line.rstrip()) for line in process.stdout]
    if process.returncode:
        sys.exit("\n".join([f"{arguments} failed:", *(line for _, line in lines)]))
    return [*lines, (time.monotonic() - began, "")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--skip", nargs="*", default=[], choices=COMMANDS)
    parser.add_argument("--lines", action="store_true", help="also print every line, with its time")
    options = parser.parse_args()
    print("| command | first line, s | longest silence, s | in all, s |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        write_project(Path(folder), options.model, options.rows)
        for name, arguments in COMMANDS.items():
            if name in options.skip:
                continue
            lines = timed_lines(arguments, folder)
            times = [seconds for seconds, _ in lines]
            silence = max(later - earlier for earlier, later in pairwise([0, *times]))
            print(f"| `{name}` | {times[0]:.1f} | {silence:.1f} | {times[-1]:.1f} |", flush=True)
            for seconds, line in lines[:-1] if options.lines else ():
                print(f"{seconds:8.1f}  {line[:90]}", file=sys.stderr)


if __name__ == "__main__":
    main()
