"""What each component is built from: its own share of a run's settings, with `auto` resolved.

`to_specs.py` makes them from a run's config.
"""

from dataclasses import dataclass

from ray_rlhf.config.algorithms import MethodSettings
from ray_rlhf.config.data import DataSettings
from ray_rlhf.config.env import EnvSettings
from ray_rlhf.config.limits import LengthSpec
from ray_rlhf.config.model import LoraSettings, ModelSettings
from ray_rlhf.config.parts import Parts
from ray_rlhf.config.sandbox import SandboxSettings


@dataclass(frozen=True)
class AdapterSpec:
    """A base model and what trains on it. It does not depend on the hardware."""

    base: ModelSettings
    lora: LoraSettings | None  # None trains the unfrozen blocks' own weights
    parts: Parts
    seed: int


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None
    stop: tuple[str, ...] = ()

    @property
    def restricts_tokens(self) -> bool:
        return bool(self.top_k) or self.top_p not in (None, 1)


@dataclass(frozen=True)
class ModelSpec(AdapterSpec):
    """The same, and how its passes run."""

    sampling: SamplingParams  # its log-probs are those of this distribution
    lengths: LengthSpec
    micro_batch_tokens: int
    activations: str  # as `learner.activations`
    compile: bool  # the learner's passes
    shards_blocks: bool  # among the learner's ranks
    offloads_blocks: bool  # to CPU memory
    cache_bytes: int = 0  # for what the frozen base computes on an offline method's rows
    first_epoch: int = 0  # the steps until rows come again; 0 in a sweep, where they all do
    cached_depths: tuple[int, ...] = ()  # of other trials, whose trunks are cached in the same pass


@dataclass(frozen=True)
class ScheduleSpec:
    """The learning rate over a run's `steps`."""

    peak: float
    steps: int
    shape: str = "constant"  # as `train.schedule`
    warmup: float = 0  # in steps, or below 1 as a share of them


@dataclass(frozen=True)
class OptimizerSpec:
    """AdamW on ZeRO."""

    schedule: ScheduleSpec
    betas: tuple[float, float]
    epsilon: float
    weight_decay: float
    max_grad_norm: float  # 0 does not clip
    zero_stage: int
    offload: str  # as `learner.offload`
    compression: str | None  # the level of the activations' compression, if they are compressed


@dataclass(frozen=True)
class OnlineSpec:
    """How a learner takes a step on scored samples."""

    batch_size: int  # the run's samples in a step, which `minibatch_size` is a share of
    minibatch_size: int
    epochs: int
    group_size: int
    max_staleness: int  # so many earlier versions of the weights are kept
    has_teacher: bool
    measures_kl: bool  # the reference runs even if there is no KL penalty
    sampler_rounds_differently: bool  # so even fresh samples are slightly off-policy
    sampled_by_vllm: bool


@dataclass(frozen=True)
class LearnerSpec:
    model: ModelSpec
    optimizer: OptimizerSpec
    algorithm: MethodSettings  # the algorithm gets these as its `settings`
    online: OnlineSpec | None  # None for an offline algorithm
    reward_moments: tuple[float, float]  # the mean and standard deviation of the data's rewards


@dataclass(frozen=True)
class EpisodeSpec:
    """The tools and the environment, and how their messages become tokens."""

    env: EnvSettings
    sandbox: SandboxSettings
    data: DataSettings  # for the system prompt, the chat template and the limit on prompts
    turn_tokens: int  # the most that the policy writes in one turn
    returns_state: bool  # a reward may read the environment's final state


@dataclass(frozen=True)
class ServerSpec:
    """What a run asks of a vLLM server, whether it starts one or joins some."""

    urls: tuple[str, ...]  # empty if it starts one
    needs_processed_logprobs: bool  # as it samples with top-k, top-p or a temperature
    max_restarts: int
    wait_seconds: float
    stall_seconds: float | None


@dataclass(frozen=True)
class VllmSpec:
    """The servers, and how to start one."""

    server: ServerSpec
    command: str
    args: tuple[str, ...]
    tensor_parallel: int
    gpus: float  # the sampler's share of one
    shares_gpus: bool  # with the learner, so that it sleeps between requests
    run_is_local: bool  # the run's folder is a path, which a joined server may see


@dataclass(frozen=True)
class SamplerSpec:
    model: ModelSpec
    sampling: SamplingParams  # a request brings its own temperature
    rows: int  # the most that decode at once
    cache_tokens: int | None  # None sizes the KV cache by the rows and the free memory
    usual_rows: int  # of a request
    group_size: int  # so many of those share a prompt
    compile: bool
    cuda_graphs: bool
    episodes: EpisodeSpec | None
    vllm: VllmSpec | None  # None for the native sampler
