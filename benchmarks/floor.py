"""The least time that an online step could take: the products that it needs, at the best rate."""

import json
import timeit
from functools import cache, partial

import torch
import transformers as hf

from ray_rlhf import ModelSettings, load_config
from ray_rlhf.core import hardware
from ray_rlhf.models.loading.pretrained import load_skeleton
from ray_rlhf.models.modules import count_parameters, decoder_blocks


@cache
def rate(dtype):
    """Operations a second on large matrices, by the fastest of torch's libraries."""
    x = torch.randn(2048, 2048).to(hardware.device(), getattr(torch, dtype))
    products = [lambda: (x @ x)[0, 0].item()]
    if x.is_cpu and torch.backends.mkldnn.is_available():
        products.append(partial(torch.ops.mkldnn._linear_pointwise, x, x, None, "none", [], ""))
    return 2 * len(x) ** 3 / min(min(timeit.repeat(one, number=1)) for one in products)


def floors(run):
    """Seconds for each step. The run must have logged all of its samples."""
    config = load_config(run / "config.yaml")
    model = load_skeleton(config.model, "language model")
    blocks, unfrozen = decoder_blocks(model), config.model.num_layers_unfrozen
    whole, head = count_parameters(blocks), model.get_output_embeddings().weight.numel()
    branch = whole if unfrozen == -1 else count_parameters(blocks[-unfrozen:])
    # The reference, if there is a KL penalty; forward and backward in each epoch.
    passes = (config.algorithm.kl_coef > 0) + 2 * config.algorithm.epochs
    lines = [json.loads(line) for line in (run / "samples.jsonl").read_text().splitlines()]
    for step in range(1, config.train.steps + 1):
        samples = [line for line in lines if line["step"] == step]
        written = sum(len(one["response_ids"]) for one in samples)
        distinct = {tuple(one["prompt_ids"]) for one in samples}
        prompts = len({ids[: end + 1] for ids in distinct for end in range(len(ids))})
        read = prompts + written - len(samples)  # no block reads a response's last token
        weights = read * (whole + passes * branch) + written * (1 + passes) * head
        yield 2 * (weights + _scoring(config.rewards[0], samples)) / rate(config.model.dtype)


def _scoring(reward, samples):
    if reward.type != "model":
        return 0
    texts = [one["prompt"] + one["response"] for one in samples]
    tokens = sum(map(len, hf.AutoTokenizer.from_pretrained(reward.name)(texts).input_ids))
    classifier = load_skeleton(ModelSettings(name=reward.name), "classifier")
    return tokens * count_parameters(decoder_blocks(classifier))
