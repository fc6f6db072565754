"""Settings of the roles, and of the cluster that they run on."""

import shlex
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from ray_rlhf.config.base import (
    Auto,
    Count,
    NonNegative,
    Positive,
    Settings,
    Text,
    Whole,
)
from ray_rlhf.config.marks import Effect, Mark

_MOST_NEW_TOKENS = 4096  # under `max_new_tokens: auto`
# Options of `vllm serve` that `args` may not give, with what decides each.
_OWN_OPTIONS = {
    ("--host", "--port", "--uds", "--api-key"): "the server listens on loopback, for this run only",
    ("--tensor-parallel-size", "-tp"): "set rollout.vllm.tensor_parallel",
    ("--pipeline-parallel-size", "-pp"): "a server has rollout.vllm.tensor_parallel GPUs",
    ("--data-parallel-size", "-dp"): "an adapter would reach one replica; set rollout.workers",
    ("--model", "--served-model-name", "--revision"): "the server runs model.name",
    ("--dtype",): "set model.dtype",
    ("--logprobs-mode",): "the learner needs the log-probs that it would compute itself",
    ("--config",): "list that file's options here",
}


class RoleSettings(Settings):
    workers: Count | Auto = 1
    """The number of workers. Each takes one of Ray's CPUs."""
    gpus: Annotated[Annotated[float, Field(ge=0, le=1)] | Auto, Mark.UNRECORDED] = "auto"
    """Each worker's share of one GPU. Ray schedules by it, but does not enforce it."""


class VllmSettings(Settings):
    command: Annotated[Text, Mark.SECRET_IN_COMMAND] = "vllm"
    """The command that `serve` and its options are added to. A bare name is looked for on `PATH`,
    and then in the environment that `make vllm` builds."""
    urls: Annotated[list[Text], Mark.SECRET_IN_TEXT] = Field(default_factory=list)
    """Servers to join, such as `http://host:8000`. With none, each rollout worker starts one."""
    tensor_parallel: Count = 1
    """The GPUs of each server that is started, all on one node."""
    args: Annotated[list[Annotated[str, Mark.SECRET_IN_COMMAND]], Mark.SECRET_IN_COMMAND] = Field(
        default_factory=list
    )
    """More options of `vllm serve`, such as `[--gpu-memory-utilization, 0.5]`."""

    @field_validator("command")
    @classmethod
    def _has_words(cls, command: str) -> str:
        if not shlex.split(command):
            raise ValueError("should name a program")
        return command

    @field_validator("urls")
    @classmethod
    def _without_api_path(cls, urls: list[str]) -> list[str]:
        for url in urls:
            if not url.startswith(("http://", "https://")):
                raise ValueError(f"'{url}' should start with http:// or https://")
        return list(dict.fromkeys(url.rstrip("/").removesuffix("/v1") for url in urls))

    @field_validator("args")
    @classmethod
    def _leaves_our_options(cls, args: list[str]) -> list[str]:
        for given in (arg.partition("=")[0].replace("_", "-") for arg in args):
            for options, reason in _OWN_OPTIONS.items():
                if given in options:
                    raise ValueError(f"{given} cannot be given: {reason}")
        return args

    @model_validator(mode="after")
    def _joins_or_starts(self) -> Self:
        if self.urls and (self.args or self.tensor_parallel > 1):
            raise ValueError(
                "args and tensor_parallel are for a server that the run starts, but urls joins one"
            )
        return self


class RolloutSettings(RoleSettings):
    engine: Annotated[Literal["native", "vllm"], Mark.UNRECORDED] = "native"
    """The built-in sampler, or a [vLLM server](vllm.md), which can span several GPUs."""
    vllm: Annotated[VllmSettings, Mark.UNRECORDED] = Field(default_factory=VllmSettings)
    """The server of `engine: vllm`."""
    workers: Annotated[Whole | Auto, Mark.UNRECORDED] = "auto"
    """The number of samplers. With 0 the learner's ranks sample, on their own copy of the model.
    auto: 1 on a CPU, and 0 on GPUs, unless samplers need [their own](clusters.md#placement)."""
    max_new_tokens: Count | Auto = "auto"
    """A response is cut off here. auto: what its own prompt leaves of the context, up to 4,096."""
    context_tokens: Count | Auto = "auto"
    """The most tokens of a prompt with its response. auto: the model's context, or a teacher's if
    that is shorter."""
    temperature: Positive = 1.0
    """The sampling temperature. The policy's and the reference's log-probs use it too."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Nucleus sampling. The learner renormalises over the same tokens, to stay unbiased."""
    top_k: Whole | None = None
    """Top-k sampling, which is renormalised in the same way."""
    stop: list[Text] = Field(default_factory=list)
    """Strings that end a response. The learner keeps their tokens; rewards see the text before."""
    samples_per_prompt: Count | Auto = "auto"
    """The group size. auto: 1 for PPO; 8 for GRPO and RLOO, which need at least 2."""
    max_staleness: Annotated[Whole, Effect.TENSORS] = 0
    """How many steps the sampler's weights lag behind, so that sampling overlaps with learning."""
    chunk_size: Annotated[Count | Auto, Mark.UNRECORDED] = "auto"
    """The most rows that a sampler decodes at once, and the samples that are scored together. auto:
    64 on a CPU, and up to 256 on a GPU, as far as a [hybrid's states](memory.md#hybrids-and-images)
    fit. Lower it to give several scorers a share."""
    compile: Annotated[bool | Auto, Mark.UNRECORDED] = "auto"
    """`torch.compile` for the sampler's blocks. auto: where the run is long enough to repay it. A
    GPU also decodes in CUDA graphs, unless this is false."""
    kv_cache_tokens: Annotated[Count | Auto, Mark.UNRECORDED] = "auto"
    """The size of each sampler's KV cache. When it is full, the youngest rows wait and prefill
    again. auto: enough for `chunk_size` rows of full length, or else
    [what the memory holds](memory.md#the-kv-cache)."""
    cache_gb: Annotated[NonNegative | Auto, Mark.UNRECORDED] = "auto"
    """GiB of trunk output to send with a step's samples; the learner recomputes the rest. auto: 1.
    """

    @property
    def most_new_tokens(self) -> int:
        """`max_new_tokens`, where the context has room."""
        return _MOST_NEW_TOKENS if self.max_new_tokens == "auto" else self.max_new_tokens

    @property
    def starts_vllm(self) -> bool:
        return self.engine == "vllm" and not self.vllm.urls

    @property
    def joins_vllm(self) -> bool:
        return self.engine == "vllm" and bool(self.vllm.urls)

    @model_validator(mode="after")
    def _vllm_has_a_worker(self) -> Self:
        if self.engine == "vllm" and self.workers == 0:
            raise ValueError(
                "workers: 0 samples on the learner's own weights, which engine: vllm cannot. With "
                "workers: 1, vLLM shares the learner's GPUs if it has none of its own"
            )
        return self


class LearnerSettings(RoleSettings):
    workers: Count | Auto = "auto"
    """The number of ranks. auto: one on each GPU that the samplers leave, or 1 on a CPU."""
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 2
    """What ZeRO shards: 0 nothing, 1 the optimiser state, 2 also the gradients, 3 also the
    decoder's blocks."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """Offload to CPU memory: the optimiser state (from stage 1), or with `all` also the blocks
    (stage 3)."""
    micro_batch_tokens: Count | Auto = "auto"
    """Tokens in a forward pass, of the learner and of the sampler's prefill. auto: 2048 on a CPU;
    on a GPU as many as its memory holds, from 512 to 8192."""
    activations: Literal["auto", "keep", "recompute", "compress"] = "auto"
    """What the trained blocks save for the backward pass; `recompute` is gradient checkpointing.
    auto: `keep`, or `recompute` if a GPU's memory needs it."""
    compression: Literal["L1", "L1.1", "L1.2", "L2", "L2.1", "L2.2"] = "L2"
    """The level of `activations: compress`."""
    compile: bool | Auto = "auto"
    """`torch.compile` for the learner's blocks. auto: where the run is long enough to repay it."""
    cache_gb: Annotated[NonNegative | Auto, Mark.UNRECORDED] = "auto"
    """GiB of each rank's host memory in which an offline method [keeps](memory.md#the-frozen-cache)
    the trunk's output and the reference's log-probs. auto: up to 8 if rows come again, else 0."""

    @property
    def has_own_gpu(self) -> bool:
        """Whether `gpus` is too large a share for Ray to put two ranks on one GPU."""
        return self.gpus == "auto" or self.gpus > 0.5

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if self.zero_stage < (stage := {"none": 0, "optimizer": 1, "all": 3}[self.offload]):
            raise ValueError(f"offload: {self.offload} needs a zero_stage of at least {stage}")
        if self.workers not in (1, "auto") and self.gpus and not self.has_own_gpu:
            raise ValueError("two ranks cannot share a GPU, so gpus should be above 0.5")
        if self.activations == "compress" and self.compression >= "L2" and self.zero_stage == 3:
            raise ValueError(
                f"compression: {self.compression} takes gradients of its own, which zero_stage: 3 "
                "does not allow; choose L1, or lower the stage"
            )
        return self


class ClusterSettings(Settings):
    address: Text | None = None
    """A Ray cluster to join. null: the one in `RAY_ADDRESS` or of the submitted job, else a private
    one."""
    inline: bool = False
    """Run in one process without Ray, as for a debugger."""
    max_restarts: Whole = 5
    """How often a worker may die on one chunk, or the run restart without a new checkpoint."""
    wait_seconds: NonNegative = 3600.0
    """How long to wait for room on a busy or growing cluster."""
    stall_seconds: Positive | None = 60.0
    """A worker that has not run at all for this long is replaced. The
    [other deadlines](clusters.md#stuck-workers) are multiples of it. null: wait for ever."""

    @model_validator(mode="after")
    def _inline_has_no_cluster(self) -> Self:
        if self.inline and self.address:
            raise ValueError("an inline run uses no Ray, so it takes no address")
        return self
