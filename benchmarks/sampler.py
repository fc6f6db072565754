"""Hard work for the sampler: one long prompt among short ones, long-tailed responses, and top_p."""

import argparse
import json
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from peak_memory import host_peak
from running import python

from ray_rlhf.commands.doctor.random_policy import settings
from ray_rlhf.config.specs import SamplingParams
from ray_rlhf.config.to_specs import sampler_spec
from ray_rlhf.core import hardware
from ray_rlhf.core.records import Request
from ray_rlhf.rollout.engine import EngineSpec, SamplingEngine
from ray_rlhf.rollout.rows import Row
from ray_rlhf.rollout.sampler import NativeSampler
from ray_rlhf.rollout.token_sampling import TokenSampler

SLOTS, LONGEST = 64, 400


def cost(model, short, long):
    """Seconds, and GiB above what the loaded sampler holds. It needs a process of its own."""
    sampler = NativeSampler(
        sampler_spec(settings(model, "rollout.max_new_tokens=24", "rollout.chunk_size=128"))
    )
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


def long_tail(model):
    """The lengths are drawn first, and end tokens are ignored, so that the tail is known."""
    sampler, random = NativeSampler(sampler_spec(settings(model))), np.random.default_rng(0)
    sampler.stop_criteria.end_tokens.clear()
    lengths = random.lognormal(np.log(90), 0.9, 256).clip(1, LONGEST).astype(int)
    prompts = random.integers(10, 9000, (32, 8)).repeat(8, 0).tolist()
    uniforms, worst, tokens = [random.random(k) for k in lengths], SLOTS * (8 + LONGEST), []
    print(
        f"256 responses of {lengths.sum():,} tokens, the longest {lengths.max()}, {SLOTS} slots. "
        f"Full slots would take {lengths.sum() / SLOTS:.0f} decode steps, and fixed chunks "
        f"{lengths.reshape(-1, SLOTS).max(1).sum()}"
    )
    for cache in worst, worst // 4:
        spec = EngineSpec(SLOTS, cache, prefill_tokens=2048)
        engine = SamplingEngine(sampler.policy, sampler.stop_criteria, spec)
        rows = [Row(n, ids, [], uniforms[n], False, lengths[n]) for n, ids in enumerate(prompts)]
        for row in rows:
            engine.add_request(row)
        while engine.can_step:
            engine.step()
        tokens.append([row.ids for row in rows])
        preemptions = sum(row.preemptions for row in rows)
        print(f"a cache of {cache:,}: {engine.decode_steps} steps, {preemptions} preemptions")
    print(f"{sum(full == quarter for full, quarter in zip(*tokens, strict=True))} are the same")


def top_p():
    """The draw alone, with a vocabulary of Qwen's size."""
    logits, uniforms = 3 * torch.randn(SLOTS, 151_936), torch.rand(SLOTS)
    works = {"sorting the logits": partial(logits.sort, 1)}
    for name, params in {
        "a draw": SamplingParams(),
        "with top_p": SamplingParams(top_p=0.9),
    }.items():
        works[name] = partial(TokenSampler([params] * SLOTS, logits.device), logits, uniforms)
    for name, work in works.items():
        print(f"{name}: {1000 * min(timeit.repeat(work, number=1)):.0f} ms")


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
    top_p()


if __name__ == "__main__":
    main()
