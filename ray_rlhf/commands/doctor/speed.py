"""Tokens a second of our sampler and learner, and of plain `generate` with PEFT."""

import platform
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch

from ray_rlhf.commands.doctor.random_policy import GROUP, RandomPolicy, settings, write_random_model
from ray_rlhf.config.to_specs import model_spec
from ray_rlhf.core import hardware
from ray_rlhf.models.policy import Policy

_NAMES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
_NAMES += " num_key_value_heads tie_word_embeddings"
SHAPES = {  # the first suits a CPU; then Qwen2.5's, and last Llama 3's
    size: dict(zip(_NAMES.split(), numbers, strict=True))
    for size, numbers in {
        "20M": (16384, 512, 1536, 4, 8, 2, True),
        "0.5B": (151936, 896, 4864, 24, 14, 2, True),
        "1.5B": (151936, 1536, 8960, 28, 12, 2, True),
        "3B": (151936, 2048, 11008, 36, 16, 2, True),
        "7B": (152064, 3584, 18944, 28, 28, 4, False),
        "8B": (128256, 4096, 14336, 32, 32, 8, False),
    }.items()
}
_SIZE = {"cpu": "20M", "cuda": "0.5B"}
_ROWS, _TOKENS = 64, 64  # of a prompt, and of a response


def machine() -> dict[str, str]:
    cuda = hardware.device().type == "cuda"
    cpu = f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"
    versions = {name: version(name) for name in ("ray-rlhf", "torch", "transformers")}
    return {"device": torch.cuda.get_device_name() if cuda else cpu, **versions}


def measure(folder: Path, speed: dict[str, float]) -> str:
    """Fill in `speed`, and return a description of the workload."""
    size = _SIZE[hardware.device().type]
    model = write_random_model(folder / size, "llama", **SHAPES[size])
    config = settings(model, f"rollout.max_new_tokens={_TOKENS}")
    random_policy = RandomPolicy(config, Policy(model_spec(config), learning=True))
    prompts = random_prompts(_ROWS, _TOKENS)
    speed["sampler_tokens_per_second"] = sampling_speed(random_policy, prompts)
    speed["generate_tokens_per_second"] = generate_speed(random_policy, prompts)
    speed["learner_tokens_per_second"] = learning_speed(random_policy, prompts)
    return f"a {size} model in {config.model.dtype}, {_ROWS} rows of {_TOKENS} + {_TOKENS} tokens"


def random_prompts(rows: int, tokens: int) -> list[list[int]]:
    """One prompt for each group."""
    return np.random.default_rng(0).integers(2, 10_000, (rows // GROUP, tokens)).tolist()


def sampling_speed(random_policy: RandomPolicy, prompts: list[list[int]]) -> float:
    return per_second(
        lambda: sum(len(sample.response.ids) for sample in random_policy.sample(prompts))
    )


def generate_speed(random_policy: RandomPolicy, prompts: list[list[int]]) -> float:
    """The adapter has the base's dtype, which is PEFT's fastest short of merging it."""
    dtype = random_policy.policy.model.dtype
    most = random_policy.policy.limits.response
    plain = random_policy.plain(dtype).to(dtype)
    ids = torch.tensor(prompts).repeat_interleave(GROUP, 0).to(hardware.device())
    options: dict[str, Any] = dict(do_sample=True, top_k=0, max_new_tokens=most, pad_token_id=0)

    def generate() -> int:
        whole = plain.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
        return int(whole[:, ids.shape[1] :].count_nonzero())

    return per_second(generate)


def learning_speed(random_policy: RandomPolicy, prompts: list[list[int]]) -> float:
    """Forward and backward over the prompts' and responses' tokens, two groups at a time."""
    rows, policy = [sample.tokens for sample in random_policy.sample(prompts)], random_policy.policy
    random_policy.sampler.release()

    def learn() -> int:
        for at in range(0, len(rows), 2 * GROUP):
            policy(rows[at : at + 2 * GROUP]).logprobs.sum().backward()
        gradient = policy.trained()[0].grad
        assert gradient is not None and gradient.isfinite().all()  # this waits for the device
        return sum(len(row.ids) for row in rows)

    return per_second(learn)


def per_second(work: Callable[[], int]) -> float:
    """`work` returns its tokens. Its first run, which captures and compiles, does not count."""
    work()
    began = perf_counter()
    return work() / (perf_counter() - began)
