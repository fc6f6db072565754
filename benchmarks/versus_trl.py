"""Time ray-rlhf on Ray, and then TRL, on the same work. Prints a Markdown table."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

from floor import floors
from peak_memory import peak_memory
from running import metrics, python, ray_rlhf, write_rows

from ray_rlhf import load_config
from ray_rlhf.config.data import DataSource
from ray_rlhf.core.hardware import probe
from ray_rlhf.data.rows import read_rows

HERE = Path(__file__).resolve().parent
ALL, DPO = "model.num_layers_unfrozen=-1", "algorithm.name=dpo"
WORKLOADS = {  # a file, its data, and what differs from it
    "ppo": ("ppo", "prompts"),
    "grpo": ("grpo", "prompts"),
    "grpo_all": ("grpo", "prompts", ALL),
    "grpo_math": ("grpo_math", "problems"),
    "grpo_fewshot": ("grpo_fewshot", "problems"),
    "sft": ("sft", "pairs"),
    "sft_all": ("sft", "pairs", ALL),
    "dpo": ("sft", "pairs", DPO),
    "dpo_all": ("sft", "pairs", DPO, ALL),
}
COMPILED = ("grpo_math", "grpo_fewshot")  # as `auto` does in a run of a usual length
PHASES = ("rollout", "reward", "learn")
DTYPES = ("bfloat16", "float32")


def theirs(settings):
    """The steps of the release of TRL that the figures are for, which is installed apart."""
    last_with_ppo = load_config(settings[0], settings[1:]).algorithm.name == "ppo"
    version = "1.12.0" if last_with_ppo else "1.20.0"
    package = HERE / ".peers" / f"trl-{version}"
    if not package.exists():
        python("-m", "pip", "install", "--no-deps", "--target", package, f"trl=={version}")
    return steps_of_trl(settings, PYTHONPATH=str(package))


def steps_of_trl(settings, **environment):
    """As they end."""
    variables = os.environ | environment | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, HERE / "trl_peer.py", *settings]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=log) as peer,
    ):
        try:
            yield from (json.loads(line[5:]) for line in peer.stdout if line.startswith(b"step "))
            if peer.wait():
                log.seek(0)
                sys.exit(f"TRL failed:\n{log.read().decode()[-3000:]}")
        finally:
            peer.kill()


def their_fastest(settings, dtypes):
    """Seconds a step, dtype and GiB. A dtype is given up once a step is far behind the best."""
    found = []
    for dtype in dtypes:
        seconds = []
        with peak_memory() as memory:
            for step in theirs([*settings, f"model.dtype={dtype}"]):
                seconds.append(step["time/step"])
                if found and seconds[-1] > 1.5 * min(found)[0]:
                    break
        print(f"TRL in {dtype}:", *(f"{one:.1f}" for one in seconds), "s", file=sys.stderr)
        found.append((median(seconds[1:] or seconds), dtype, memory.gib))  # the first warms up
    return min(found)


def few_shots(problems):
    shots = [
        f"Question: {row['question']}\nAnswer: {re.sub('<<.*?>>', '', row['answer'])}"
        for row in (row | {"answer": row["answer"].replace("\n", " ")} for row in problems)
    ]
    return "\n\n".join(["Solve the problem as in these examples.", *shots]) + "\n"


def write_data(args, folder):
    """A pair is a problem with its own solution, and with the next one's."""
    source = DataSource(path=args.gsm8k, subset=None if Path(args.gsm8k).exists() else "main")
    problems = [row.values for row in read_rows(source, ("train",))]
    pairs = [
        {
            "prompt": row["question"],
            "chosen": f" {row['answer']}",
            "rejected": f" {other['answer']}",
        }
        for row, other in pairwise(problems[: 16 * args.steps + 1])
    ]
    (folder / "shots.txt").write_text(few_shots(problems[-3:]))
    write_rows(folder / "problems.jsonl", problems[:1024])
    write_rows(folder / "pairs.jsonl", pairs)


def compare(name, args, folder):
    file, data, *changes = WORKLOADS[name]
    rows = args.prompts if data == "prompts" else folder / f"{data}.jsonl"
    settings = [HERE / "workloads" / f"{file}.yaml", f"data.train={rows}", *changes]
    settings.append(f"train.steps={args.steps}")
    if name == "grpo_fewshot":
        settings.append(f"data.system_prompt={json.dumps((folder / 'shots.txt').read_text())}")
    own = [f"model.dtype={args.dtype}", f"output_dir={folder / name}", "train.log_samples=64"]
    if name in args.compile:
        own += ["rollout.compile=true", "learner.compile=true"]
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / f"{name}-inductor")  # so it starts cold
    with peak_memory() as memory:
        ray_rlhf("train", *settings, *own)
    first, *steps = metrics(folder / name)  # the first warms up, and compiles
    step = median(line["time/step"] for line in steps)
    cells, peer_gib = [name, "", f"{step:.1f}", ""], ""
    if args.trl_dtypes:
        peer_step, peer_dtype, peer_memory = their_fastest(settings, args.trl_dtypes)
        cells[1], cells[3] = f"{peer_step:.1f} ({peer_dtype})", f"{peer_step / step:.1f}×"
        peer_gib = f"{peer_memory:.1f}"
    cells.append(f"{first['time/step'] - step:.0f}" if name in args.compile else "")
    phases = share = ""
    if data != "pairs":
        phases = " / ".join(f"{median(line[f'time/{p}'] for line in steps):.1f}" for p in PHASES)
        least = zip(list(floors(folder / name))[1:], steps, strict=True)
        share = f"{median(floor / line['time/step'] for floor, line in least):.0%}"
    return [*cells, phases, share, peer_gib, f"{memory.gib:.1f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", default=HERE.parent / "configs/data/prompts_train.jsonl")
    parser.add_argument("--gsm8k", default="openai/gsm8k", help="a hub id, or its train.jsonl")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    # Emulated bfloat16 is many times slower than float32, so it is tried only on request.
    likeliest = DTYPES if probe().native_bfloat16 else DTYPES[1:]
    parser.add_argument("--dtype", choices=DTYPES, default=likeliest[0], help="ours")
    parser.add_argument(
        "--trl-dtypes", nargs="*", choices=DTYPES, default=likeliest, help="with none, only ours"
    )
    parser.add_argument("--compile", nargs="*", choices=WORKLOADS, default=COMPILED, help="ours")
    parser.add_argument("--steps", type=int, default=4, help="at least 2")
    args = parser.parse_args()

    print(
        "| workload | TRL, s | ours, s | speed | compiling, s | sample / score / learn, s "
        "| of the floor | TRL, GiB | ours, GiB |"
    )
    print("| --- " * 9 + "|")
    with tempfile.TemporaryDirectory() as folder:
        if any(WORKLOADS[name][1] != "prompts" for name in args.workloads):
            write_data(args, Path(folder))
        for name in args.workloads:
            print(f"| {' | '.join(compare(name, args, Path(folder)))} |", flush=True)


if __name__ == "__main__":
    main()
