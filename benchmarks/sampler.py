"""Uneven work for the sampler: one long prompt among short ones, and long-tailed responses."""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from peak_memory import host_peak
from running import python

from ray_rlhf import hardware
from ray_rlhf.commands.doctor.random_policy import settings
from ray_rlhf.records import Request
from ray_rlhf.rollout.rows import Row
from ray_rlhf.rollout.sampler import NativeSampler

SLOTS = 64


def cost(model, short, long):
    """Seconds, and GiB above what the loaded sampler holds. It needs a process of its own."""
    sampler = NativeSampler(settings(model, "rollout.max_new_tokens=24", "rollout.chunk_size=128"))
    random = np.random.default_rng(0)
    prompts = [random.integers(10, 9000, n).tolist() for n in [900] * long + [8] * short]
    list(sampler.generate(Request([[5, 6]], [(0,)], 1.0, 0)))
    request = Request(prompts, [(n,) for n in range(len(prompts))], 1.0, 0)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading
    before, seconds = psutil.Process().memory_info().rss, []
    for _ in range(3):
        began = time.perf_counter()
        list(sampler.generate(request))
        seconds.append(time.perf_counter() - began)
    return min(seconds), (host_peak(psutil.Process()) - before) / 2**30


@torch.no_grad()
def long_tail(model):
    """The lengths are drawn first, and end tokens are ignored, so that the tail is known."""
    sampler, random = NativeSampler(settings(model)), np.random.default_rng(0)
    sampler.stop_criteria.end_tokens.clear()
    lengths = random.lognormal(np.log(44), 0.9, 512).clip(1, 400).astype(int)
    prompts = random.integers(10, 9000, (64, 8)).repeat(8, 0).tolist()
    rows = [Row(n, prompts[n], [], random.random(k), False, k) for n, k in enumerate(lengths)]
    steps = sum(taken for _, taken in sampler.paged.decode(rows, 1.0, SLOTS, 2048))
    in_chunks = lengths.reshape(-1, SLOTS).max(1).sum()
    print(
        f"512 responses of {lengths.sum():,} tokens, the longest {lengths.max()}, {SLOTS} slots: "
        f"{steps} decode steps. Tokens / slots + the longest is "
        f"{lengths.sum() / SLOTS + lengths.max():.0f}, and fixed chunks would take {in_chunks}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--cost", nargs=2, type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if hardware.device().type != "cpu":
        parser.error("it measures the host's memory; set CUDA_VISIBLE_DEVICES to an empty string")
    if args.cost:
        print(json.dumps(cost(args.model, *args.cost)))
        return
    found = {}
    for name, counts in {"127 short": (127, 0), "1 long": (0, 1), "together": (127, 1)}.items():
        printed = python(__file__, "--model", args.model, "--cost", *counts)
        found[name] = np.array(json.loads(printed.splitlines()[-1]))
        print(f"{name}: {found[name][0]:.2f} s, {found[name][1]:.3f} GiB")
    ratios = found["together"] / (found["127 short"] + found["1 long"])
    print(f"together against apart: {ratios[0]:.2f}× the time, {ratios[1]:.2f}× the memory")
    long_tail(args.model)


if __name__ == "__main__":
    main()
