"""From a run's config to each component's spec.

The config's `auto` settings must be resolved for `model_spec`, `learner_spec` and `sampler_spec`.
"""

import math
from dataclasses import dataclass, replace

from ray_rlhf.config.algorithms import OnlineSettings
from ray_rlhf.config.base import not_auto
from ray_rlhf.config.limits import LengthSpec, or_unlimited
from ray_rlhf.config.settings import Config
from ray_rlhf.config.specs import (
    AdapterSpec,
    EpisodeSpec,
    LearnerSpec,
    ModelSpec,
    OnlineSpec,
    OptimizerSpec,
    SamplerSpec,
    SamplingParams,
    ScheduleSpec,
    ServerSpec,
    VllmSpec,
)
from ray_rlhf.config.vllm import temperatures, vllm_shares_gpus
from ray_rlhf.core.storage import is_uri


def adapter_spec(config: Config) -> AdapterSpec:
    return AdapterSpec(config.model, config.lora, config.algorithm.parts, config.seed)


def model_spec(config: Config) -> ModelSpec:
    learner = config.learner
    return ModelSpec(
        **vars(adapter_spec(config)),
        sampling=_sampling(config, config.rollout.temperature if config.online else 1.0),
        lengths=length_spec(config),
        micro_batch_tokens=not_auto(learner.micro_batch_tokens),
        # A stored run may leave this at auto.
        activations="keep" if learner.activations == "auto" else learner.activations,
        compile=learner.compile is True,
        shards_blocks=learner.zero_stage == 3,
        offloads_blocks=learner.offload == "all",
    )


def length_spec(config: Config) -> LengthSpec:
    data, rollout, env = config.data, config.rollout, config.env
    return LengthSpec(
        model_name=config.model.name,
        context=or_unlimited(rollout.context_tokens),
        prompt=_unless_auto(data.max_prompt_tokens),
        truncates=data.truncates,
        longest_prompt=data.longest_prompt,
        response=rollout.most_new_tokens,
        open_ended=rollout.max_new_tokens == "auto",
        turns=env.max_turns if env else 0,
        episode=_unless_auto(env.max_tokens) if env else None,
    )


@dataclass(frozen=True)
class LearnerOptions:
    """What a learner needs that no setting says: its data and its sweep decide these."""

    measures_kl: bool = False  # the reference runs at each online step, even with no KL penalty
    reward_moments: tuple[float, float] = (0.0, 1.0)  # an offline run's mean and deviation
    depths: tuple[int, ...] = ()  # the values of `model.num_layers_unfrozen` in its sweep
    first_epoch: int = 0  # as in `ModelSpec`


def learner_spec(config: Config, options: LearnerOptions | None = None) -> LearnerSpec:
    options = options or LearnerOptions()
    algorithm, online = config.algorithm, None
    if isinstance(algorithm, OnlineSettings):
        online = OnlineSpec(
            batch_size=config.train.batch_size,
            minibatch_size=not_auto(algorithm.minibatch_size),
            epochs=not_auto(algorithm.epochs),
            group_size=config.group_size,
            max_staleness=config.rollout.max_staleness,
            has_teacher=config.distills,
            measures_kl=options.measures_kl,
            sampler_rounds_differently=config.sampler_rounds_differently,
            sampled_by_vllm=config.rollout.engine == "vllm",
        )
    cache_gb = 0 if online or config.learner.cache_gb == "auto" else config.learner.cache_gb
    model = replace(
        model_spec(config),
        cache_bytes=int(cache_gb * 2**30),
        cached_depths=options.depths,
        first_epoch=options.first_epoch,
    )
    return LearnerSpec(model, _optimizer(config), algorithm, online, options.reward_moments)


def sampler_spec(config: Config) -> SamplerSpec:
    rollout = config.rollout
    rows = not_auto(rollout.chunk_size)
    samplers = not_auto(rollout.workers) or not_auto(config.learner.workers)
    return SamplerSpec(
        model=model_spec(config),
        sampling=_sampling(config, rollout.temperature),
        rows=rows,
        cache_tokens=_unless_auto(rollout.kv_cache_tokens),
        usual_rows=min(rows, math.ceil(config.train.batch_size / samplers)),
        group_size=config.group_size,
        compile=rollout.compile is True,
        cuda_graphs=rollout.compile is not False,
        episodes=episode_spec(config) if config.env else None,
        vllm=_vllm(config) if rollout.engine == "vllm" else None,
    )


def episode_spec(config: Config) -> EpisodeSpec:
    assert config.env
    return EpisodeSpec(
        env=config.env,
        sandbox=config.sandbox,
        data=config.data,
        turn_tokens=config.rollout.most_new_tokens,
        returns_state=any(reward.type == "function" for reward in config.rewards),
    )


def server_spec(config: Config) -> ServerSpec:
    cluster, tempered = config.cluster, set(temperatures(config).values()) != {1}
    return ServerSpec(
        urls=tuple(config.rollout.vllm.urls),
        needs_processed_logprobs=tempered or _sampling(config).restricts_tokens,
        max_restarts=cluster.max_restarts,
        wait_seconds=cluster.wait_seconds,
        stall_seconds=cluster.stall_seconds,
    )


def _sampling(config: Config, temperature: float = 1.0) -> SamplingParams:
    rollout = config.rollout
    return SamplingParams(temperature, rollout.top_k, rollout.top_p, tuple(rollout.stop))


def _optimizer(config: Config) -> OptimizerSpec:
    train, learner = config.train, config.learner
    peak, steps = not_auto(train.learning_rate), not_auto(train.steps)
    return OptimizerSpec(
        schedule=ScheduleSpec(peak, steps, train.schedule, train.warmup_steps),
        betas=(train.adam_beta1, train.adam_beta2),
        epsilon=train.adam_epsilon,
        weight_decay=train.weight_decay,
        max_grad_norm=train.max_grad_norm or 0.0,
        zero_stage=learner.zero_stage,
        offload=learner.offload,
        compression=learner.compression if learner.activations == "compress" else None,
    )


def _vllm(config: Config) -> VllmSpec:
    settings = config.rollout.vllm
    return VllmSpec(
        server=server_spec(config),
        command=settings.command,
        args=tuple(settings.args),
        tensor_parallel=settings.tensor_parallel,
        gpus=not_auto(config.rollout.gpus),
        shares_gpus=vllm_shares_gpus(config),
        run_is_local=not is_uri(config.output_dir),
    )


def _unless_auto(tokens: int | str) -> int | None:
    return tokens if isinstance(tokens, int) else None
