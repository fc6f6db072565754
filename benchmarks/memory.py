"""Quantisation, corrected starts and saved activations, on SmolLM2 and GSM8K, as Markdown rows."""

import argparse
import json
import re
from pathlib import Path
from statistics import median

import torch
import yaml
from running import metrics, ray_rlhf, write_rows

from ray_rlhf import load_config
from ray_rlhf.config.to_specs import model_spec
from ray_rlhf.core.hardware import Hardware
from ray_rlhf.core.records import Tokens
from ray_rlhf.data.split import split_rows
from ray_rlhf.models.activations.compression import Compressor, allocate_bits
from ray_rlhf.models.policy import Policy
from ray_rlhf.planning.lora_init import write_init
from ray_rlhf.planning.plan import make_plan
from ray_rlhf.store.finished import with_init_from

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NF4 = "model.quantization=nf4"


def prepare(out, folder):
    """Each row is raw text: a question, a line break and its answer."""
    for split, count in (("train", 512), ("test", 32)):
        rows = map(json.loads, (folder / f"{split}.jsonl").read_text().splitlines()[:count])
        write_rows(
            out / f"{split}.jsonl", [{"text": f"{r['question']}\n{r['answer']}"} for r in rows]
        )
    settings = {
        "model": {"name": MODEL, "dtype": "float32"},
        "data": {"train": "train.jsonl", "max_response_tokens": 128, "truncate": "right"},
        "algorithm": {"name": "sft"},
        "train": {"batch_size": 4, "resume": False},
        "cluster": {"inline": True},
    }
    (out / "sft.yaml").write_text(yaml.safe_dump(settings))
    return out / "sft.yaml"


def policy_of(config, *overrides):
    plan = make_plan(c := load_config(config, overrides), split_rows(c), config.parent / "tokens")
    plan = plan.resolved(Hardware(cuda=False, native_bfloat16=False, threads=1), gpus=0)
    folder = config.parent / "-".join(("start", *overrides))
    if plan.config.corrects and not folder.exists():
        folder.mkdir()
        write_init(plan, folder)
    return Policy(model_spec(with_init_from(plan.config, str(folder))), learning=True)


def held_out(config, policy):
    texts = [json.loads(line)["text"] for line in (config.parent / "test.jsonl").open()]
    rows = [ids[:128] for ids in policy.base.tokenizer(texts).input_ids]
    return [Tokens(ids, [(1, len(ids))]) for ids in rows]


@torch.no_grad()
def starts(config):
    def loss(*overrides):
        policy = policy_of(config, *overrides)
        return -policy(held_out(config, policy)).logprobs.mean().item()

    exact, rounded = loss(), loss(NF4)
    print(f"| unquantised | {exact:.3f} | |\n| nf4 | {rounded:.3f} | |")
    print(f"| int8 | {loss('model.quantization=int8'):.3f} | |")
    for init in ("loftq", "calibrated"):
        found = loss(NF4, f"lora.init={init}", "lora.rank=64")
        print(f"| nf4, {init} | {found:.3f} | {(rounded - found) / (rounded - exact):.0%} |")


def gradients(config):
    """Bytes are those of all that autograd holds for the blocks, compressed or not."""
    policy, draw = policy_of(config), torch.Generator().manual_seed(0)
    rows, own = held_out(config, policy), {p.data_ptr() for p in policy.parameters()}
    for name, tensor in policy.trainable["policy"].items():
        if name.endswith("up"):  # at zero, half of the gradient would be zero too
            tensor.data.normal_(std=1e-3, generator=draw)

    def gradient():
        parts = torch.autograd.grad(policy(rows[:4]).logprobs.mean(), policy.trained())
        return torch.cat([part.flatten() for part in parts])

    def note(tensor):
        storage = tensor.untyped_storage()
        held[storage.data_ptr()] = 0 if storage.data_ptr() in own else storage.nbytes()
        return tensor

    held = {}
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        policy(rows[:4])
    exact, whole = gradient(), sum(held.values())
    for level in ("L1.1", "L1", "L1.2", "L2", "L2.1", "L2.2"):
        policy.compressor, used = None, Compressor(level, policy.branch, exact.device)
        if level == "L2":
            measured = used.measure(lambda: policy(rows[4:5]).logprobs.sum(), policy.trained())
        if used.adaptive:
            used.bits_by_site = allocate_bits(*measured, used.bits)
        policy.compressor = used
        cosine = torch.cosine_similarity(gradient(), exact, 0)
        ratio = whole / (whole - used.exact_bytes + used.stored_bytes)
        print(f"| {level} | {ratio:.1f}× | {cosine:.3f} |", flush=True)


def trained(config, name, *overrides):
    ray_rlhf("train", config, f"output_dir={config.parent / name}", *overrides)
    return metrics(config.parent / name)


def learning(config):
    for kind in ("keep", "compress"):
        own = f"learner.activations={kind}", f"data.eval={config.parent}/test.jsonl", "eval.every=0"
        first, *_, last = trained(config, kind, *own, "train.steps=16")
        print(f"| {kind} | {first['eval/loss']:.3f} | {last['eval/loss']:.3f} |", flush=True)


def peaks(config):
    """Of the whole process, against what `plan` says."""
    large = "train.batch_size=12", "learner.micro_batch_tokens=1536", "train.steps=2"
    kinds = [[f"learner.activations={kind}"] for kind in ("keep", "recompute", "compress")]
    for own in [*kinds, [NF4, "model.num_layers_unfrozen=8"]]:
        planned = re.search(r"learner-0 .* ([\d.]+) *\n", ray_rlhf("plan", config, *large, *own))[1]
        steps = trained(config, "peak", *large, *own)
        seconds = median(step["time/step"] for step in steps[1:])
        print(
            f"| {' '.join(own)} | {seconds:.1f} | {steps[-1]['memory/peak_gb']:.2f} | {planned} |",
            flush=True,
        )


def main():
    trials = {trial.__name__: trial for trial in (starts, gradients, learning, peaks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with GSM8K's train.jsonl and test.jsonl")
    parser.add_argument("--trials", nargs="+", choices=trials, default=list(trials))
    parser.add_argument("--out", type=Path, default="runs/memory")
    args = parser.parse_args()
    config = prepare(args.out.resolve(), args.folder)
    for name in args.trials:
        trials[name](config)


if __name__ == "__main__":
    main()
