"""What the benchmarks share: running ray-rlhf as a user does, and reading what it wrote."""

import json
import os
import subprocess
import sys
from pathlib import Path


def python(*arguments, interpreter=sys.executable, **environment):
    done = subprocess.run(
        [interpreter, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def ray_rlhf(*arguments):
    return python("-m", "ray_rlhf", *arguments)


def metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path
