"""What the trials of scale share: the tests' tiny random model, and a run that takes a moment."""

import subprocess
import sys
from pathlib import Path

import yaml
from running import metrics, write_rows
from safetensors.torch import load_file

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests import kit, tiny

ADAPTER = "adapter/adapter_model.safetensors"
REWARD = """
import time

def vowels(responses, seconds=0):
    time.sleep(seconds)
    return [sum(map(text.count, "aeiou")) for text in responses]
"""


def prepare(out):
    """The settings' file."""
    write_rows(out / "prompts.jsonl", [{"prompt": prompt} for prompt in kit.PROMPTS])
    write_rows(out / "eval.jsonl", [{"prompt": prompt} for prompt in kit.EVAL_PROMPTS])
    (out / "reward.py").write_text(REWARD)
    settings = {
        "model": {"name": tiny.language_model(out / "model", "gpt2"), "num_layers_unfrozen": 2},
        "data": {"train": "prompts.jsonl", "eval": "eval.jsonl"},
        "algorithm": {"name": "ppo", "epochs": 1, "minibatch_size": 5, "kl_target": 1},
        "rollout": {"max_new_tokens": 6, "chunk_size": 5},
        "rewards": [{"type": "function", "path": "reward.py:vowels"}],
        "train": {"steps": 5, "batch_size": 10, "learning_rate": 1e-3},
        "learner": {"micro_batch_tokens": 30},
    }
    settings["model"]["dtype"] = "float32"
    (out / "tiny.yaml").write_text(yaml.safe_dump(settings))
    return out / "tiny.yaml"


def start(config, run, *overrides):
    """`train`, in the background. What it prints goes into a file beside the run."""
    command = [sys.executable, "-m", "ray_rlhf", "train", config, f"output_dir={run}", *overrides]
    with Path(f"{run}.txt").open("a") as log:
        return subprocess.Popen(command, stdout=log, stderr=log)


def step_reached(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b"\n") - 1 if path.exists() else -1


def gaps(run, expected):
    """The largest difference of the adapters, and the largest relative one of `grad_norm`."""
    found, wanted = load_file(run / ADAPTER), load_file(expected / ADAPTER)
    steps = zip(metrics(run)[1:], metrics(expected)[1:], strict=True)
    return (
        max((found[name] - wanted[name]).abs().max().item() for name in wanted),
        max(abs(one["grad_norm"] / other["grad_norm"] - 1) for one, other in steps),
    )


def identical(run, expected):
    steps = [[line["step"] for line in metrics(one)] for one in (run, expected)]
    names = ADAPTER, "adapter/heads.safetensors", "samples.jsonl", "eval_samples.jsonl"
    return steps[0] == steps[1] and all(
        (run / name).read_bytes() == (expected / name).read_bytes() for name in names
    )
