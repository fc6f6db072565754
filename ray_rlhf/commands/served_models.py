"""Loading what `serve` and `chat` were given, on one base. Each is what `generate` samples from."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray_rlhf.commands.local_run import on_this_machine
from ray_rlhf.commands.model_source import as_at_step_0
from ray_rlhf.commands.restoring import restore_policy, trained_config
from ray_rlhf.commands.served_sources import Source
from ray_rlhf.config.base import with_values
from ray_rlhf.config.limits import Limits, or_unlimited
from ray_rlhf.config.settings import Config
from ray_rlhf.config.to_specs import model_spec, sampler_spec
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.storage import is_uri
from ray_rlhf.envs.codec import EpisodeCodec
from ray_rlhf.models.loading.base import Base, base_skeleton
from ray_rlhf.models.loading.classes import context_length
from ray_rlhf.models.matmul import prepack
from ray_rlhf.models.policy import Policy
from ray_rlhf.planning.plan import with_headers
from ray_rlhf.rollout.budgets import CacheBudget, fitting_rows
from ray_rlhf.rollout.engine import EngineSpec
from ray_rlhf.rollout.served.batch import ServedBatch
from ray_rlhf.rollout.served.model import ServedModel
from ray_rlhf.rollout.served.shared_base import Adapter
from ray_rlhf.serving.codec import CallCodec
from ray_rlhf.store.bases import check_result_base
from ray_rlhf.store.finished import Run
from ray_rlhf.store.hub import is_hub_id
from ray_rlhf.text.tokenizer import end_tokens, load_tokenizer

_OPEN_CONTEXT = 8192  # tokens, for a model that names no limit
_BASE_SETTINGS = "name", "revision", "dtype", "quantization", "processor"
_QUANTIZATION_SETTINGS = "double_quantization", "quantize_experts"


def load_served(sources: dict[str, Source]) -> tuple[dict[str, ServedModel], ServedBatch]:
    """Several that cannot share a base are refused before any weights are loaded."""
    runs = [source for source in sources.values() if isinstance(source, Run)]
    for run in runs:
        check_result_base(run)
    with ExitStack() as stack:
        configs = {}  # whose model at step 0 is the one to serve
        for name, source in sources.items():
            given = source.config if isinstance(source, Run) else _plain(source, runs)
            config = stack.enter_context(on_this_machine(given))
            if isinstance(source, Run):
                source = replace(source, config=config)
                config = trained_config(source)
            configs[name] = config
        adapters = _shared_adapters(configs) if len(configs) > 1 else []
        if isinstance(source, Run):  # any of them would give the same base
            policy = restore_policy(source, with_reference=False)
        else:
            policy = Policy(model_spec(config), learning=False)
        first = next(iter(configs.values()))
        spec = _engine_spec(policy, first, max(_context(policy, own) for own in configs.values()))
        prepack(policy.model, spec.rows)
        models = {
            name: _served(policy, config, slot, spec.cache_tokens)
            for slot, (name, config) in enumerate(configs.items())
        }
        return models, ServedBatch(policy, adapters, spec)


def _plain(config: Config, runs: list[Run]) -> Config:
    """Beside runs, a plain model takes their dtype and their processor's options."""
    if runs and not config.model.processor:
        config = with_values(config, {"model.processor": runs[0].config.model.processor})
    if runs and config.model.dtype == "auto":
        config = with_values(config, {"model.dtype": runs[0].config.model.dtype})
    return with_headers(as_at_step_0(config), conversational=True)


def _shared_adapters(configs: dict[str, Config]) -> list[Adapter]:
    adapters, (first, *_) = [], configs
    for name, config in configs.items():
        base = base_skeleton(config.model)
        if cause := _why_alone(config, base):
            raise InputError(f"{name} cannot share a base, as {cause}; serve it alone")
        adapters.append(base.start.lora_weights)
        tensors = (tensor for own in adapters[-1].values() for tensor in own.parameters())
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise InputError(f"{name} has weights that are not finite; leave it out")
    wanted = _base_of(configs[first])
    for name, config in configs.items():
        for key, value in _base_of(config).items():
            if value != wanted[key]:
                advice = ", or give all one with --set model.dtype=..." if key == "dtype" else ""
                raise InputError(
                    f"{name} cannot share a base with {first}, as its model.{key} is {value} and "
                    f"not {wanted[key]}; serve them apart{advice}"
                )
    return adapters


def _why_alone(config: Config, base: Base) -> str:
    """What it changes beyond LoRA on linear layers, which is all that a batch can mix."""
    start = base.start
    if not config.lora:
        return "it trained the base's own weights (lora: null)"
    if config.lora.init_from:
        return "it has lora.init_from"
    if config.algorithm.parts.q_heads:
        return "its Q heads guide its sampling"
    if base.added or start.embeddings or start.embedding_lora or start.unties:
        return "it has embeddings of its own, for added or trained tokens"
    if any(weights.for_experts for weights in start.lora_weights.values()):
        return "it adapts a mixture's fused experts"
    return ""


def _base_of(config: Config) -> dict[str, Any]:
    """The settings that decide the frozen weights, and the pixels that they are given."""
    model = config.model
    more = _QUANTIZATION_SETTINGS if model.quantization != "none" else ()
    settings = {key: getattr(model, key) for key in (*_BASE_SETTINGS, *more)}
    if is_hub_id(model.name) or is_uri(model.name):
        return settings
    return settings | {"name": Path(model.name).resolve(), "revision": None}


def _context(policy: Policy, config: Config) -> int:
    own, given = context_length(policy.model.config), config.rollout.context_tokens
    if own:
        return min(own, or_unlimited(given))
    return given if isinstance(given, int) else _OPEN_CONTEXT


def _engine_spec(policy: Policy, config: Config, context: int) -> EngineSpec:
    spec, limits = sampler_spec(config), Limits(context, context, context, open_ended=True)
    tokens = CacheBudget(spec, policy, limits).most
    prefill = spec.model.micro_batch_tokens
    return EngineSpec(fitting_rows(spec, policy), tokens, prefill, spec.compile, spec.cuda_graphs)


def _served(policy: Policy, config: Config, slot: int, cache_tokens: int) -> ServedModel:
    tokenizer = load_tokenizer(config.model)
    ends = end_tokens(tokenizer, policy.model)
    codec = EpisodeCodec(config.env, config.data, tokenizer, ends, config.model)
    _ = codec.processor  # now, so that no request waits for it
    context = _context(policy, config)
    setting = "" if context == context_length(policy.model.config) else "rollout.context_tokens"
    if policy.backbone.layers and cache_tokens < context:
        context, setting = cache_tokens, "rollout.kv_cache_tokens"
    return ServedModel(
        codec=CallCodec(codec, config.data, policy.backbone.seq2seq),
        adapter=slot,
        sampling=sampler_spec(config).sampling,
        keeps_stop=config.env is not None,
        context=context,
        context_setting=setting,
        vocabulary=policy.base.embedded_tokens,
    )
