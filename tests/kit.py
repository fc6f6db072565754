"""Settings and samples for tests, and log-probs computed the plain way to compare with."""

import csv
import json
import random
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import yaml
from pyarrow import fs
from safetensors.torch import load_file
from typer.testing import CliRunner

from ray_rlhf import Experience, load_config
from ray_rlhf.cli.app import app
from ray_rlhf.config import to_specs
from ray_rlhf.core.records import Prompt, Request, Response, Sample, Weights
from ray_rlhf.envs.codec import EpisodeCodec
from ray_rlhf.models.policy import Policy
from ray_rlhf.planning import vllm
from ray_rlhf.planning.auto import resolve
from ray_rlhf.rollout.factory import build_sampler
from ray_rlhf.rollout.protocol import in_chunks

FORMAT_1 = Path(__file__).parent / "commands/format_1"
PROMPTS = ["the film", "a story of the sea is not", "what", "the food was bad and so"]
# Every offline method finds what it needs in these.
ROWS = [
    {"prompt": prompt, "response": " good", "reward": n, "chosen": " good", "rejected": " was bad"}
    for n, prompt in enumerate(PROMPTS)
]
EVAL_PROMPTS = ["the sea", "a story of the film is not", "when", "the food was good and so"]
EVAL_ROWS = [row | {"prompt": prompt} for row, prompt in zip(ROWS, EVAL_PROMPTS, strict=True)]
# With this reward, most groups are tied.
DAPO = ["rewards.0.path=mine.py:rare", "algorithm.dynamic_sampling=true", "algorithm.kl_coef=0"]
DAPO += ["algorithm.overlong_tokens=2", "algorithm.minibatch_size=8", "train.adam_epsilon=1e-6"]
CACHED = 1e-6  # an offline trial's trunk comes from the frozen cache, and rounds differently
PROMPT_IDS = [[5, 6, 7, 8, 9, 10, 11], [20], [30, 31, 32], [30, 31, 32], [40, 41, 42, 43, 44]]


def long(*values):
    """A case that only `make test-long` runs."""
    return pytest.param(*values, marks=pytest.mark.long)


def settings(model="none", *overrides, trained_width=1, **sections):
    """Resolved settings for float32 on a CPU."""
    base = {
        "model": {"name": model},
        "lora": {"rank": 4, "alpha": 12},
        "algorithm": {"name": "ppo"},
        "rollout": {"max_new_tokens": 8},
        "train": {"steps": 10, "batch_size": 8, "learning_rate": 0.01},
    }
    config = load_config(base | sections, overrides)
    return resolve(
        config, rows=8, cuda=False, native_bfloat16=False, gpus=0, trained_width=trained_width
    )[0]


def policy(config, learning=True):
    return Policy(to_specs.model_spec(config), learning=learning)


def sampler(config, policy=None):
    """The one that `rollout.engine` names. The native one may share a `policy`."""
    return build_sampler(to_specs.sampler_spec(config), policy=policy)


def learner(config, start=None, measures_kl=False):
    from ray_rlhf.training.learner import Learner  # DeepSpeed is slow to import

    options = to_specs.LearnerOptions(measures_kl)
    return Learner(to_specs.learner_spec(config, options), start=start)


def served_adapter(config):
    return vllm.served_adapter(config)


def episode_codec(config, tokenizer, end_tokens):
    return EpisodeCodec(config.env, config.data, tokenizer, end_tokens)


def sample(prompt_ids=(5,), ids=(6,), *, prompt="", text="", ended=True, **columns):
    response = Response(list(ids), [0.0] * len(ids), text, ended)
    return Sample(Prompt(prompt, list(prompt_ids), columns), response)


def experience(mask, logprobs, reference, values, scores, group_size):
    """Of a step that was sampled on-policy, with no teacher."""
    rest = logprobs, 0 * logprobs, torch.zeros(len(mask), dtype=torch.bool)
    return Experience(mask, logprobs, reference, values, scores, group_size, *rest)


def sharing_prompts(seed):
    """Groups of equal prompts, most of which start with one of two long prefixes."""
    rng, prompts = random.Random(seed), []
    prefixes = [[], *(rng.choices(range(5, 99), k=rng.randint(20, 70)) for _ in range(2))]
    for _ in range(6):
        prompt = rng.choice(prefixes) + rng.choices(range(5, 99), k=rng.randint(1, 40))
        prompts += [prompt] * rng.randint(1, 4)
    return prompts


def weights(sampler, source=None):
    """A new version, from `source`, a policy, or else from the sampler's own."""
    return Weights((sampler.version or 0) + 1, (source or sampler.policy).export_weights())


def request(sampler, prompts=PROMPT_IDS, seeds=None, cache_bytes=2**30, temperature=None, **more):
    temperature = sampler.spec.sampling.temperature if temperature is None else temperature
    seeds = [(n,) for n in seeds or range(len(prompts))]
    return Request(prompts, seeds, temperature, cache_bytes, **more)


def draw(sampler, source=None, prompts=PROMPT_IDS, seeds=None, **options):
    sampler.load(weights(sampler, source))
    (finished,) = in_chunks(sampler, request(sampler, prompts, seeds, **options), len(prompts))
    responses = finished.responses.values()
    return [Sample(Prompt("", ids), one) for ids, one in zip(prompts, responses, strict=True)]


def tokens(samples):
    return [one.tokens for one in samples]


def uncached(samples):
    return [one.with_trunk(None) for one in samples]


def response_ids(samples):
    return [one.response.ids for one in samples]


def sampled_logprobs(samples):
    return torch.tensor([value for one in samples for value in one.response.logprobs])


def disturb(policy):
    """Move every trainable tensor, as training would."""
    generator = torch.Generator().manual_seed(3)
    for tensors in policy.trainable.values():
        for tensor in tensors.values():
            tensor.data += 0.03 * torch.randn(tensor.shape, generator=generator).to(tensor.device)


def plain_logprobs(model, samples, temperature=1.0):
    """From a transformers model's own logits, one unpadded sample at a time."""
    found = []
    for one in samples:
        prompt, response = torch.tensor([one.prompt.ids]), torch.tensor([one.response.ids])
        if model.config.is_encoder_decoder:
            logits = model(input_ids=prompt, labels=response).logits
        else:
            whole = torch.cat([prompt, response], dim=1)
            logits = model(input_ids=whole).logits[:, prompt.shape[1] - 1 : -1]
        found.append((logits / temperature).log_softmax(-1).gather(2, response[..., None]))
    return torch.cat(found, dim=1).flatten()


def assert_close(actual, expected, within=1e-4):
    expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual.detach(), expected.detach(), atol=within, rtol=0)


def command(*arguments, status=0):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def imported(*arguments, **options):
    """The modules that a command loads in a fresh process."""
    line = [sys.executable, "-X", "importtime", "-m", "ray_rlhf", *arguments]
    report = subprocess.run(line, capture_output=True, text=True, **options).stderr
    return {row.rpartition("|")[2].strip() for row in report.splitlines()}


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def documented_code(page):
    """The Python examples of a page of the manual, as one file."""
    text = (Path(__file__).parents[1] / f"docs/{page}.md").read_text()
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def write_project(folder, gpt2):
    """A user's configs, data and rewards."""
    write_lines(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    write_lines(folder / "rows.jsonl", ROWS)
    write_lines(folder / "eval_prompts.jsonl", [{"prompt": prompt} for prompt in EVAL_PROMPTS])
    write_lines(folder / "eval_rows.jsonl", EVAL_ROWS)
    (folder / "mine.py").write_text(
        "def vowels(responses):\n"
        "    return [sum(map(text.count, 'aeiou')) for text in responses]\n"
        "def rare(responses):\n"
        "    return ['th' in text for text in responses]\n"
        "def broken(responses):\n"
        "    return 1 / 0\n"
    )
    settings = {
        "model": {"name": gpt2, "num_layers_unfrozen": 2, "dtype": "float32"},
        "data": {"train": "prompts.jsonl", "eval": "eval_prompts.jsonl"},
        "algorithm": {"name": "grpo"},
        "rollout": {"max_new_tokens": 6, "samples_per_prompt": 4},
        "rewards": [{"type": "function", "path": "mine.py:vowels"}],
        "train": {"steps": 3, "batch_size": 16, "learning_rate": 0.01},
    }
    (folder / "tiny.yaml").write_text(yaml.safe_dump(settings))
    offline = {
        "model": settings["model"],
        "lora": {"rank": 4, "alpha": 12},
        "data": {"train": "rows.jsonl", "eval": "eval_rows.jsonl"},
        "algorithm": {"name": "sft"},
        "rollout": {"max_new_tokens": 6},
        "train": {"steps": 3, "learning_rate": 0.01},
        "cluster": {"inline": True},
    }
    (folder / "offline.yaml").write_text(yaml.safe_dump(offline))
    return folder


def chat(*texts, first="user"):
    """Messages whose speakers take turns."""
    speakers = ["user", "assistant"][:: 1 if first == "user" else -1]
    return [{"role": speakers[n % 2], "content": text} for n, text in enumerate(texts)]


def marked(tokenizer, tokens):
    edges = [0, *(edge for span in tokens.spans for edge in span), len(tokens.ids)]
    pieces = [tokenizer.decode(tokens.ids[start:end]) for start, end in pairwise(edges)]
    return "".join(f"«{piece}»" if n % 2 else piece for n, piece in enumerate(pieces))


def assert_same_run(run, expected, within=0.0):
    """The same result, and the same steps, samples and gradient norms on the way."""
    (result,) = expected.glob("[am]*/*model.safetensors")
    for path in result.parent.glob("*.safetensors"):
        found, wanted = load_file(run / path.relative_to(expected)), load_file(path)
        torch.testing.assert_close(found, wanted, atol=within, rtol=0, msg=lambda m: f"{run}: {m}")
    for name, key in (("samples", "response_ids"), ("metrics", "step"), ("metrics", "grad_norm")):
        found, wanted = (
            [line.get(key, 0) for line in json_lines(one / f"{name}.jsonl")]
            for one in (run, expected)
        )
        close = pytest.approx(wanted, rel=10 * within, abs=0) if key == "grad_norm" else wanted
        assert found == close, run


def stored(uri):
    """The names of the files under a URI, by pyarrow alone."""
    system, root = fs.FileSystem.from_uri(uri)
    found = system.get_file_info(fs.FileSelector(root, allow_not_found=True, recursive=True))
    return [info.path.removeprefix(f"{root}/") for info in found if info.is_file]


def download(uri, folder):
    system, root = fs.FileSystem.from_uri(uri)
    for name in stored(uri):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(system.open_input_file(f"{root}/{name}").read())
    return folder
