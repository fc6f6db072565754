"""Trials of `ray-rlhf serve`: `python benchmarks/serving.py speed|soak`. Both need `openai`.

`speed` compares 32 clients at once with one batch of 32 through `Trainer.sample`, on one run.
`soak` sends 10,000 requests to a tiny model, abandons a tenth, and watches memory and pages.
"""

import argparse
import asyncio
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

import openai
import psutil

import ray_rlhf
from ray_rlhf.serving.endpoint import Endpoint
from tests import tiny
from tests.serving import served

CLIENTS = 32
SUBJECTS = "fox", "sailor", "robot", "baker", "dragon", "teacher", "whale", "clock"
PLACES = "a forest", "a city", "the desert", "winter"
CHATS = [
    [{"role": "user", "content": f"Write a long story about a {subject} in {place}."}]
    for subject in SUBJECTS
    for place in PLACES
]


def rate(count_tokens):
    began = time.perf_counter()
    tokens = count_tokens()
    return tokens / (time.perf_counter() - began), tokens


def trainers_rates(options, run):
    """It leaves a run behind, so that the server samples through an adapter of the same size."""
    config = {
        "model": {"name": options.model},
        "algorithm": {"name": "grpo"},
        "rollout": {"max_new_tokens": options.tokens, "samples_per_prompt": 2, "compile": False},
        "learner": {"compile": False},
        "train": {"batch_size": CLIENTS},
        "cluster": {"inline": True},
        "output_dir": str(run),
    }
    with ray_rlhf.Trainer(config) as trainer:

        def batch():
            return sum(len(sample.response_ids) for sample in trainer.sample(CHATS, n=1))

        warm_up = trainer.sample(CHATS[:1], n=2, max_new_tokens=2)
        trainer.learn(warm_up, [0.0, 0.0])
        trainer.sample(CHATS, n=1, max_new_tokens=2)
        return [rate(batch) for _ in range(options.rounds)]


@contextmanager
def server(run):
    line = [sys.executable, "-m", "ray_rlhf", "serve", run, "--port=0", "--api-key=benchmark"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.findall(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.terminate()


async def ask(client, messages, tokens, stream):
    """Returns how many tokens the reply has."""
    asked = {"model": "run", "messages": messages, "max_tokens": tokens}
    if not stream:
        return (await client.chat.completions.create(**asked)).usage.completion_tokens
    with_usage = {"stream": True, "stream_options": {"include_usage": True}}
    *_, last = [chunk async for chunk in await client.chat.completions.create(**asked | with_usage)]
    return last.usage.completion_tokens


def speed(options, folder):
    rates = {"one batch through Trainer.sample": trainers_rates(options, folder / "run")}
    with server(folder / "run") as url, asyncio.Runner() as runner:
        client = openai.AsyncOpenAI(base_url=url, api_key="benchmark", max_retries=0)

        async def together(stream, tokens=options.tokens):
            return sum(await asyncio.gather(*(ask(client, own, tokens, stream) for own in CHATS)))

        for stream in (False, True):
            runner.run(together(stream, tokens=2))
        for name, stream in ("32 clients", False), ("32 clients, streamed", True):
            rates[name] = [
                rate(lambda stream=stream: runner.run(together(stream)))
                for _ in range(options.rounds)
            ]
        runner.run(client.close())
    print("| | tokens a second | each round | tokens a row | share |\n|" + " --- |" * 5)
    medians = {name: median(speed for speed, _ in own) for name, own in rates.items()}
    for name, own in rates.items():
        rounds = ", ".join(f"{speed:.0f}" for speed, _ in own)
        length = sum(tokens for _, tokens in own) / len(own) / CLIENTS
        share = medians[name] / next(iter(medians.values()))
        print(f"| {name} | {medians[name]:.0f} | {rounds} | {length:.1f} | {share:.0%} |")


async def send(client, number, outcomes):
    """An abandoned request could go on to the end of the context."""
    rng, abandons = random.Random(number), number % 10 == 0
    asked = {
        "model": "tiny",
        "messages": [{"role": "user", "content": f"{'the sea ' * rng.randint(1, 30)}{number}"}],
        "max_tokens": None if abandons else rng.randint(1, 12),
        "temperature": 0 if abandons else 1,
        "logprobs": rng.random() < 0.2,
    }
    create = client.chat.completions.create
    if abandons and number % 20:
        async with await create(**asked, stream=True) as chunks:
            await anext(chunks)
    elif abandons:
        try:
            await create(**asked, timeout=rng.uniform(0.05, 0.5))
            abandons = False
        except openai.APITimeoutError:
            pass
    elif rng.random() < 0.5:
        await create(**asked)
    else:
        async for _ in await create(**asked, stream=True):
            pass
    outcomes["abandoned" if abandons else "answered"] += 1


async def requests(url, numbers):
    outcomes, numbers = Counter(), iter(numbers)
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:

        async def one_client():
            for number in numbers:
                await send(client, number, outcomes)

        await asyncio.gather(*(one_client() for _ in range(CLIENTS)))
    return outcomes


def soak(options, folder):
    """The server is in this process, so that its pages can be counted. So are the clients."""

    def never_ends(model):
        model.lm_head.bias[tiny.END] -= 100

    tiny.language_model(folder / "tiny", "gptj", never_ends, n_positions=2048)
    tiny.chat_tokenizer().save_pretrained(folder / "tiny")
    backend = served.load(folder / "tiny", overrides=["model.dtype=float32"])

    def sample():
        while True:
            backend.step()

    threading.Thread(target=sample, daemon=True).start()
    print("| requests | abandoned | memory, MiB | rows left | pages held |\n|" + " --- |" * 5)
    outcomes, some = Counter(), options.requests // 10
    with closing(Endpoint(backend, "127.0.0.1", 0)) as endpoint:
        for first in range(0, options.requests, some):
            outcomes += asyncio.run(requests(endpoint.base_url, range(first, first + some)))
            time.sleep(0.3)  # for the last cancellations, and far too short for a whole context
            allocator = backend.batch.paged.engine.scheduler.allocator
            held = allocator.pages - 1 - allocator.free  # page 0 is never handed out
            memory = psutil.Process().memory_info().rss / 2**20
            figures = outcomes.total(), outcomes["abandoned"], f"{memory:.1f}"
            print("|", " | ".join(map(str, (*figures, len(backend.batch.rows), held))), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["speed", "soak"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--requests", type=int, default=10_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (speed if options.trial == "speed" else soak)(options, Path(folder))


if __name__ == "__main__":
    main()
