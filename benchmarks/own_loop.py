"""GRPO steps of the calculator task: through `env.tools`, and as an agent on each client.

python -m benchmarks.own_loop RUN [--loops LOOP ...] [KEY=VALUE ...]

RUN is a run of agent_calculator or agent_openai, whose SFT stage is the warm start. The last two
loops need `openai-agents`, and `langgraph` with `langchain-openai`. Prints a Markdown table.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import yaml

ROOT = Path(__file__).resolve().parents[1]
LOOPS = {
    "tools": {"tools": [f"{ROOT}/configs/envs/calculator.py:calculator"], "max_turns": 3},
    "openai": {"agent": f"{ROOT}/configs/envs/openai_agent.py:solve"},
    "agents_sdk": {"agent": "benchmarks.frameworks.sdk_agent:solve"},
    "langgraph": {"agent": "benchmarks.frameworks.graph_agent:solve", "max_turns": 3},
}
SHOWN = ["time/step", "time/rollout", "reward/mean", "episode/turns", "episode/sequences"]
SHOWN += ["episode/failed", "grad_norm", "policy/logprob_gap"]


def train(env, warm_start, overrides, folder):
    """The metrics of each step."""
    recipe = yaml.safe_load((ROOT / "configs/agent_openai.yaml").read_text())
    own = recipe.pop("stages")["grpo"]
    config = recipe | own | {"env": env, "output_dir": str(folder / "run")}
    config["model"] = {"name": recipe["model"]["name"], "adapter": str(warm_start)}
    config["data"] = {"train": str(ROOT / "configs" / own["data"]["train"])}
    config["rollout"] = recipe["rollout"] | own["rollout"]
    config["train"]["steps"] = 3
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "ray_rlhf", "train", folder / "config.yaml", *overrides]
    subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=True)
    return list(map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=list(LOOPS))
    args = parser.parse_args()
    print(f"| loop | {' | '.join(SHOWN)} |\n" + "| --- " * (len(SHOWN) + 1) + "|")
    for loop in args.loops:
        with TemporaryDirectory() as folder:
            steps = train(LOOPS[loop], args.run.resolve() / "sft", args.overrides, Path(folder))
        means = (fmean(step[name] for step in steps[1:] or steps) for name in SHOWN)
        print(f"| {loop} | {' | '.join(f'{mean:.3g}' for mean in means)} |", flush=True)


if __name__ == "__main__":
    main()
