"""Running the real sampler and learner at a large model's shapes, and counting their live bytes.

The tensors are on the meta device. One rank runs, and its collectives move nothing.
"""

from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import transformers as hf

import ray_rlhf
from ray_rlhf.commands.doctor.speed import SHAPES
from ray_rlhf.core.hardware import Hardware
from ray_rlhf.data.split import split_rows
from ray_rlhf.models.loading import sharding
from ray_rlhf.models.recurrent import mixers
from ray_rlhf.planning.plan import make_plan
from ray_rlhf.planning.sizing import fit_to_hardware
from ray_rlhf.rollout import cuda_graphs, step_runner
from ray_rlhf.rollout.rows import StopCriteria
from ray_rlhf.training.collectives import Ranks
from ray_rlhf.training.model_runner import ModelRunner
from tests import kit, tiny
from tests.cuda import simulated_cuda

CONTEXT_GIB = 0.5  # what CUDA itself takes in each process; the meta device has none
_WIDE = dict(num_key_value_heads=8, max_position_embeddings=32768)
_QWEN3 = dict(head_dim=128, vocab_size=151936, **_WIDE)
MODELS = {  # Qwen3-0.6B, -4B and -8B, Qwen2.5-7B and -32B, Llama-3.3-70B and Qwen3-30B-A3B
    "0.6B": (
        "qwen3",
        dict(hidden_size=1024, intermediate_size=3072, num_hidden_layers=28, **_QWEN3)
        | dict(num_attention_heads=16, tie_word_embeddings=True),
    ),
    "4B": (
        "qwen3",
        dict(hidden_size=2560, intermediate_size=9728, num_hidden_layers=36, **_QWEN3)
        | dict(num_attention_heads=32, tie_word_embeddings=True),
    ),
    "8B": (
        "qwen3",
        dict(hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, **_QWEN3)
        | dict(num_attention_heads=32),
    ),
    "7B": ("qwen2", SHAPES["7B"]),
    "32B": (
        "qwen2",
        dict(hidden_size=5120, intermediate_size=27648, num_hidden_layers=64, **_WIDE)
        | dict(num_attention_heads=40, vocab_size=152064),
    ),
    "70B": (
        "llama",
        dict(hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, **_WIDE)
        | dict(num_attention_heads=64, vocab_size=128256),
    ),
    "30B-A3B": (
        "qwen3_moe",
        dict(hidden_size=2048, moe_intermediate_size=768, num_hidden_layers=48, head_dim=128)
        | dict(num_attention_heads=32, num_key_value_heads=4, vocab_size=151936)
        | dict(num_experts=128, num_experts_per_tok=8),
    ),
    "Qwen3.5-4B": (  # without its tower; the other sizes are transformers' defaults
        "qwen3_5_text",
        dict(hidden_size=2560, intermediate_size=9216, tie_word_embeddings=True),
    ),
}


def write_model(name, **changes):
    """A folder of this name with a config and a tokenizer, and no weights."""
    architecture, shape = MODELS[name]
    config = hf.AutoConfig.for_model(architecture, **shape | changes, eos_token_id=tiny.END)
    config.save_pretrained(name)
    tiny.tokenizer().save_pretrained(name)


def write_prompts(path, count, tokens):
    """Also writes as many others to hold out, as `eval_` and the same name."""
    for name, first in (path, 0), (f"eval_{path}", count):
        prompts = (f"{first + number:03}" + "#" * (tokens - 3) for number in range(count))
        kit.write_lines(Path(name), [{"prompt": prompt, "answer": "1"} for prompt in prompts])


def planned(config, overrides, gpus, gib):
    config = ray_rlhf.load_config(config, overrides)
    plan = make_plan(config, split_rows(config), Path("tokens").resolve())
    return fit_to_hardware(plan, Hardware(True, True, 1, gib), gpus)


def counted(plan):
    """The peak GiB of each role, through a step's samples, an evaluation, and two updates."""
    config, peaks = plan.config, {}
    prompts = plan.data.train.take(range(config.prompts_per_step))
    groups = [prompt.ids for prompt in prompts for _ in range(config.group_size)]
    held_out = [prompt.ids for prompt in plan.data.held_out.prompts]
    ranks, samplers = Ranks(0, config.learner.workers), config.rollout.workers

    def append(criteria, row, *drawn, real=StopCriteria.append):
        """The cache is allocated whole, so a row's later steps hold no more."""
        real(criteria, row, *drawn)
        row.ended = True

    @patch.object(StopCriteria, "append", append)
    def sample(sampler):
        for own in groups, held_out:
            own = own[: len(own) // (samplers or ranks.world_size)]
            assert sum(len(one.responses) for one in sampler.generate(kit.request(sampler, own)))

    if samplers and config.rollout.engine == "native":
        with _without_weights(1) as device:
            sample(kit.sampler(config))
            peaks["rollout"] = device.peak / 2**30 + CONTEXT_GIB
    with _without_weights(ranks.world_size) as device:
        policy = kit.policy(config)
        held = _optimizer_state(plan)
        if not samplers:
            sample(sampler := kit.sampler(config, policy))
            held = held, sampler  # its KV cache stays
        samples = [kit.sample(ids, [1] * config.rollout.max_new_tokens) for ids in groups]
        runner = ModelRunner(policy, policy, ranks)
        with patch("ray_rlhf.training.model_runner.fetch_trunks"):
            batches = runner.sample_batches(range(len(samples)), samples)
        for batch in batches[:2]:
            policy(batch.sequences).logprobs.sum().backward()
        del held
        peaks["learner"] = device.peak / 2**30 + CONTEXT_GIB
    return peaks


def counted_learner(plan, response_lengths):
    """The learner's peak GiB with no sampler, over a step of responses of each of these lengths."""
    config, ranks = plan.config, Ranks(0, plan.config.learner.workers)
    prompts = plan.data.train.take(range(config.prompts_per_step))
    groups = [prompt.ids for prompt in prompts for _ in range(config.group_size)]
    with _without_weights(ranks.world_size) as device:
        policy, held = kit.policy(config), _optimizer_state(plan)
        for length in response_lengths:
            samples = [kit.sample(ids, [1] * length) for ids in groups]
            with patch("ray_rlhf.training.model_runner.fetch_trunks"):
                batches = ModelRunner(policy, policy, ranks).sample_batches(
                    range(len(samples)), samples
                )
            policy(batches[0].sequences).logprobs.sum().backward()
        del held
        return device.peak / 2**30 + CONTEXT_GIB


def _optimizer_state(plan):
    """DeepSpeed does not run here. This has the size of a rank's moments and of ZeRO's copy."""
    learner = plan.config.learner
    each = 3 / learner.workers if learner.zero_stage else 2
    return torch.empty(int(plan.trainable_size * each * (learner.offload == "none")), device="cuda")


@contextmanager
def _without_weights(ranks):
    def skeleton(name, config, dtype, **_):
        with torch.device("meta"):
            model = hf.AutoModelForCausalLM.from_config(config, dtype=dtype)
        return model, {"missing_keys": [], "mismatched_keys": []}

    def prefill_batches(spans, budget, real=step_runner.prefill_batches):
        """Only the passes with the most tokens, keys and rows run, as the others hold no more."""
        batches = list(real(spans, budget))
        sizes = lambda span: span.end - span.start, lambda span: span.end, lambda _: 1
        largest = (max(batches, key=lambda own: sum(map(size, own)), default=0) for size in sizes)
        chosen = set(map(id, largest))
        return (batch for batch in batches if id(batch) in chosen)

    def prefill(runner, spans, budget, record, known=None, real=step_runner.StepRunner.prefill):
        return real(runner, spans, budget, False)

    group = SimpleNamespace(is_initialized=lambda: True, get_rank=int, get_world_size=lambda: ranks)
    group.broadcast = group.all_reduce = lambda *_, **__: None
    replaced = {
        (hf.AutoModelForCausalLM, "from_pretrained"): skeleton,
        (step_runner, "prefill_batches"): prefill_batches,
        (step_runner.StepRunner, "prefill"): prefill,
        (cuda_graphs, "_CHECKED_TOKENS"): 1,  # the later checks hold no more
        (cuda_graphs, "_FEWEST_ROWS"): 2**20,  # the smaller graphs fit in the largest one's memory
        (mixers, "_reads_its_state"): lambda *_: True,  # meta has no values to tell by
        (sharding, "dist"): group,
        (sharding.BlockShards, "on_any_rank"): lambda _, flags: flags,  # meta has no values
    }
    with ExitStack() as stack:
        for (owner, name), value in replaced.items():
            stack.enter_context(patch.object(owner, name, value))
        yield stack.enter_context(simulated_cuda(meta=True))
