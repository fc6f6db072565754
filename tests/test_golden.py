"""Every algorithm still gives its stored loss curve, samples and result.

    python -m tests.test_golden [--ray] [--only CASE] [dotted.key=value ...]
    python -m tests.test_golden --write [--only CASE]

The first prints each case's largest differences from the files in tests/golden. The second
rewrites those files, which is right only after a change that is meant to alter what is learned.
"""

import argparse
import io
import json
import math
import os
import shutil
import sys
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from safetensors.torch import load_file, save_file

import ray_rlhf

STORED = Path(__file__).parent / "golden"
BASE = Path(__file__).parent / "commands/format_1/base"
TOLERANCE = 2e-5  # AVX2 and AVX-512 differ by up to 1e-6
CURVES = ("loss", "grad_norm", "learning_rate", "reward/", "kl/", "teacher_kl", "dynamic/", "eval/")

PROMPTS = ["the film", "a story of the sea is not", "what", "the food was bad and so"]
PROMPTS += ["two and two", "when we come to think", "this one", "it is so long"]
EVAL_PROMPTS = ["the sea", "a story of the film is not", "when", "the food was good and so"]
GOOD = [" was good", " is good and long", " good"]
BAD = [" bad", " was not so good", " was bad", " is not"]
USER_CODE = """
import ray_rlhf


def vowels(responses):
    return [sum(map(text.count, "aeiou")) for text in responses]


def rare(responses):
    return ["th" in text for text in responses]


class Reinforce(ray_rlhf.Algorithm):
    baseline = 0.0

    def advantages(self, experience):
        advantages = experience.scores - self.baseline
        self.baseline = 0.5 * self.baseline + 0.5 * experience.scores.mean().item()
        return advantages

    def loss(self, outputs, targets):
        return -targets.advantages * outputs.logprobs
"""

PPO = ["algorithm.name=ppo", "algorithm.epochs=2", "algorithm.minibatch_size=8"]
PPO += ["rollout.samples_per_prompt=1", "algorithm.kl_target=0.1", "algorithm.scale_scores=true"]
GRPO = ["algorithm.name=grpo"]
# Each case's kind of rows, and its overrides. `{project}` is the folder of the user's files.
CASES = {
    "sft": ("responses", ["algorithm.name=sft", "train.schedule=cosine", "train.warmup_steps=1"]),
    "dpo": ("pairs", ["algorithm.name=dpo"]),
    "kto": ("labels", ["algorithm.name=kto"]),
    "reward_model": ("pairs", ["algorithm.name=reward_model"]),
    "ilql": ("scores", ["algorithm.name=ilql"]),
    "ppo_shared_critic": ("prompts", PPO),
    "ppo_separate_critic": ("prompts", [*PPO, "algorithm.critic=separate"]),
    "grpo": ("prompts", GRPO),
    "rloo": ("prompts", ["algorithm.name=rloo", "model.num_layers_unfrozen=-1"]),
    "distill": (
        "prompts",
        ["algorithm.name=distill", "algorithm.teacher={project}/teacher", "rewards=[]"],
    ),
    "custom": ("prompts", ["algorithm.name=custom", "algorithm.path={project}/mine.py:Reinforce"]),
    "grpo_stale": ("prompts", [*GRPO, "rollout.max_staleness=1"]),
    "grpo_dynamic_sampling": (
        "prompts",
        [*GRPO, "algorithm.dynamic_sampling=true", "rewards.0.path={project}/mine.py:rare"],
    ),
    "grpo_colocated": ("prompts", [*GRPO, "rollout.workers=0"]),
    "grpo_without_lora": ("prompts", [*GRPO, "lora=null"]),
}


@dataclass
class Outcome:
    curves: dict[str, list[float | None]]  # each metric's values, from step 0
    samples: dict[str, list[list[int]]]  # the responses' ids, for training and for evaluations
    tensors: dict[str, torch.Tensor]

    @classmethod
    def of_run(cls, run):
        steps = read_lines(run / "metrics.jsonl")
        names = sorted({name for step in steps for name in step if name.startswith(CURVES)})
        curves = {name: [rounded(step.get(name)) for step in steps] for name in names}
        samples = {
            name: [line["response_ids"] for line in read_lines(run / f"{name}.jsonl")]
            for name in ("samples", "eval_samples")
        }
        files = [*run.glob("adapter/*.safetensors"), *run.glob("model/*.safetensors")]
        tensors = {
            f"{path.stem}/{name}": tensor
            for path in files
            for name, tensor in load_file(path).items()
        }
        return cls(curves, samples, tensors)

    @classmethod
    def stored(cls, case):
        values = json.loads((STORED / f"{case}.json").read_text())
        samples = {name: values.pop(name) for name in ("samples", "eval_samples")}
        return cls(values, samples, load_file(STORED / f"{case}.safetensors"))

    def store(self, case):
        lines = [
            f'"{name}": {json.dumps(values, separators=(",", ":"))}'
            for name, values in (self.curves | self.samples).items()
        ]
        (STORED / f"{case}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        save_file(self.tensors, STORED / f"{case}.safetensors")


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def rounded(value):
    return None if value is None else float(f"{value:.8g}")


def rows(kind, prompts):
    for n, prompt in enumerate(prompts):
        good, bad = GOOD[n % len(GOOD)], BAD[n % len(BAD)]
        columns = {
            "prompts": {},
            "responses": {"completion": good},
            "pairs": {"chosen": good, "rejected": bad},
            "labels": {"completion": bad if n % 2 else good, "label": not n % 2},
            "scores": {"response": bad if n % 2 else good, "reward": n % 3 - n % 2},
        }
        yield {"prompt": prompt, **columns[kind]}


def write_project(project):
    (project / "mine.py").write_text(USER_CODE)
    teacher = shutil.copytree(BASE, project / "teacher") / "model.safetensors"
    weights = {name: 1.5 * tensor for name, tensor in load_file(teacher).items()}
    save_file(weights, teacher, metadata={"format": "pt"})
    return project


def train(case, project, overrides):
    kind, own = CASES[case]
    settings = {
        "output_dir": str(project / case),
        "model": {"name": str(BASE), "num_layers_unfrozen": 1, "dtype": "float32"},
        "lora": {"rank": 2, "alpha": 4},
        "rollout": {"max_new_tokens": 6},
        # With the usual epsilon, AdamW makes a whole step out of a gradient that is only rounding.
        "train": {"steps": 4, "batch_size": 4, "learning_rate": 0.01, "adam_epsilon": 1e-3},
        "eval": {"every": 2},
    }
    if kind == "prompts":
        settings["rewards"] = [{"type": "function", "path": f"{project}/mine.py:vowels"}]
        settings["rollout"] |= {"samples_per_prompt": 4}
        settings["train"] |= {"batch_size": 16, "log_samples": 16}
    overrides = [*(override.format(project=project) for override in own), *overrides]
    data, eval_data = list(rows(kind, PROMPTS)), list(rows(kind, EVAL_PROMPTS))
    return Outcome.of_run(ray_rlhf.train(settings, overrides, data=data, eval_data=eval_data))


def differences(found, stored):
    """The largest difference in each stored curve, list of samples and tensor.

    It is relative for a metric above 1, and infinite for anything missing or of another shape.
    """
    gaps = {}
    for name, curve in stored.curves.items():
        own = found.curves.get(name, [])
        gaps[name] = max(map(metric_gap, own, curve)) if len(own) == len(curve) else math.inf
    for name, samples in stored.samples.items():
        gaps[name] = 0.0 if found.samples[name] == samples else math.inf
    for name in stored.tensors.keys() | found.tensors.keys():
        own, tensor = found.tensors.get(name), stored.tensors.get(name)
        if own is None or tensor is None or own.shape != tensor.shape:
            gaps[name] = math.inf
        else:
            gaps[name] = (own - tensor).abs().nan_to_num(math.inf).max().item()
    return gaps


def metric_gap(found, stored):
    if found is None or stored is None:
        return 0.0 if found is stored else math.inf
    return abs(found - stored) / max(abs(stored), 1) if math.isfinite(found) else math.inf


@pytest.mark.parametrize("case", CASES)
def test_a_run_gives_its_stored_curves_samples_and_result(case, tmp_path):
    found = train(case, write_project(tmp_path), ["cluster.inline=true"])
    gaps = differences(found, Outcome.stored(case))
    assert {name: gap for name, gap in gaps.items() if gap > TOLERANCE} == {}


def compare(case, found):
    """Print how a run differs from the stored one, and return whether they agree."""
    gaps = differences(found, stored := Outcome.stored(case))
    curves, tensors = (max(map(gaps.get, names)) for names in (stored.curves, stored.tensors))
    samples = "the same" if found.samples == stored.samples else "different"
    print(f"{case:22} curves {curves:.1e}  result {tensors:.1e}  samples {samples}", flush=True)
    if wrong := sorted(name for name, gap in gaps.items() if gap > TOLERANCE):
        print(f"    above {TOLERANCE}: {', '.join(wrong)}", flush=True)
    return not wrong


def main():
    from ray_rlhf.cluster.session import private_ray

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--write", action="store_true", help="rewrite the stored files")
    mode.add_argument("--ray", action="store_true", help="run every case on one private Ray")
    parser.add_argument("--only", action="append", choices=CASES, help="a case to run")
    parser.add_argument("overrides", nargs="*", help="for every case, such as learner.workers=2")
    options = parser.parse_args()
    overrides = [f"cluster.inline={not options.ray}", *options.overrides]
    os.environ.setdefault("RAY_worker_niceness", "0")  # on a busy machine they would starve
    os.environ.setdefault("RAY_RLHF_PROGRESS", "0")
    agreed = True
    with TemporaryDirectory() as folder, private_ray(cpus=8) if options.ray else nullcontext():
        project = write_project(Path(folder))
        for case in options.only or CASES:
            with redirect_stdout(io.StringIO()):
                found = train(case, project, overrides)
            if options.write:
                found.store(case)
            agreed &= compare(case, found)
    sys.exit(not agreed)


if __name__ == "__main__":
    main()
