"""The optimiser, on DeepSpeed ZeRO."""

import io
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from dataclasses import asdict, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from numpy.random import SeedSequence
from torch import Tensor, nn

from ray_rlhf.config.specs import OptimizerSpec
from ray_rlhf.core import hardware, notices
from ray_rlhf.core.errors import FLOAT16_ADVICE, RunError
from ray_rlhf.core.importing import hide_module
from ray_rlhf.core.internals.torch import tree_leaves
from ray_rlhf.core.records import Metrics, Tokens, Weights
from ray_rlhf.data.shuffling import Purpose
from ray_rlhf.models.activations.compression import Compressor, allocate_bits
from ray_rlhf.models.adapter_model import AdapterModel
from ray_rlhf.models.modules import decoder_blocks
from ray_rlhf.models.policy import Policy
from ray_rlhf.training.collectives import LOOPBACK, SINGLE_RANK, Ranks, init_process_group
from ray_rlhf.training.loss_scaling import LossScaler
from ray_rlhf.training.state import State

# On import, DeepSpeed prints, sets up its own log stream, and imports MLflow, which is slow and
# reports usage.
with redirect_stdout(io.StringIO()), hide_module("mlflow"):
    import deepspeed

    from ray_rlhf.core.internals import deepspeed as deepspeed_internals
logging.getLogger("DeepSpeed").handlers.clear()
logging.getLogger("DeepSpeed").propagate = True
deepspeed_internals.disable_shared_memory_op()

T = TypeVar("T")
_SKIPS_BEFORE_GIVING_UP = 10
_MEASURE_EVERY, _MEASURED_TOKENS = 128, 128  # for adaptive compression; also at steps 1, 2, 4, ...


class _DeepSpeedModule(nn.Module):
    """The part of a model that DeepSpeed manages: the trained tensors.

    Without LoRA they are whole blocks, which ZeRO-3 then gathers one at a time.
    """

    def __init__(self, model: AdapterModel, sharded: bool) -> None:
        super().__init__()
        by_block = sharded and not model.spec.lora
        self.blocks = nn.ModuleList(decoder_blocks(model.model) if by_block else ())
        # Gathered whole, since the trainable copies are used without a module call.
        for block in self.blocks:
            deepspeed.utils.set_z3_leaf_module(block, True)
        inside = set(self.blocks.parameters())
        for parameter in inside:  # DeepSpeed needs contiguous tensors
            parameter.data = parameter.data.contiguous()
        for number, parameter in enumerate(model.trained()):
            if parameter not in inside:
                self.register_parameter(f"trained_{number}", parameter)

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class Engine:
    """Wraps a model in DeepSpeed: an `update` is `forward` and `backward` for each micro-batch.

    It also saves and restores the trained weights and Adam's moments, unsharded.
    """

    def __init__(
        self,
        model: AdapterModel,
        spec: OptimizerSpec,
        ranks: Ranks = SINGLE_RANK,
        start: State | None = None,
    ) -> None:
        self.model, self.ranks, self.spec = model, ranks, spec
        self.stage, self.max_norm = spec.zero_stage, spec.max_grad_norm
        if start:
            start.fit_to(model)
        self.parameters = {
            f"{group}/{name}": parameter
            for group, parameters in model.trainable.items()
            for name, parameter in parameters.items()
        }
        if start:
            for name, parameter in self.parameters.items():
                parameter.data.copy_(start.tensors[f"weights/{name}"])
        groups = [
            {"name": name, "params": list(parameters.values())}
            for name, parameters in model.trainable.items()
            if parameters
        ]
        fused = hardware.device().type == "cuda" and spec.offload == "none"
        self.optimizer = torch.optim.AdamW(
            groups,
            betas=spec.betas,
            eps=spec.epsilon,
            weight_decay=spec.weight_decay,
            fused=fused or None,
        )
        if self.stage == 0:
            self.optimizer.register_step_pre_hook(self._clip_without_zero)
        if not dist.is_initialized():
            init_process_group(dist.HashStore(), 0, 1, LOOPBACK)
        self.module = _DeepSpeedModule(model, sharded=self.stage == 3)
        self.engine, *_ = deepspeed.initialize(
            model=self.module, optimizer=self.optimizer, config=self._zero_settings()
        )
        if self.stage == 3:
            zero = self.engine.optimizer
            deepspeed_internals.reduce_gradients_by_parameter(zero, self.parameters.values())
        model.eval()  # DeepSpeed switches dropout on
        self._norm_without_zero, self._updates, self._skips_in_a_row = math.nan, 0, 0
        self.scaler = None
        if model.spec.base.dtype == "float16":
            self.scaler = LossScaler(**start.counters.get("loss_scaler", {}) if start else {})
        # In float16: whether each of the update's model outputs, and each loss, was finite.
        self._finite_outputs: list[Tensor] = []
        self._finite_losses: list[Tensor] = []
        if spec.compression:
            model.compressor = Compressor(spec.compression, model.branch, hardware.device())
            bits = start.counters.get("bits", {}) if start else {}
            model.compressor.bits_by_site = bits.get(spec.compression, {})
        if start:
            self._restore_moments(start)

    def begin_step(self, step: int, example: Tokens) -> None:
        """Seed the step's activation compression, and measure its sensitivities if that is due."""
        if not (compressor := self.model.compressor):
            return
        entropy = self.model.spec.seed, Purpose.ROUNDING, step, self.ranks.rank
        compressor.generator.manual_seed(SeedSequence(entropy).generate_state(1).item())
        due = step % _MEASURE_EVERY == 0 or step.bit_count() == 1 or not compressor.bits_by_site
        if compressor.adaptive and due and self.model.branch:
            ids = example.ids[-_MEASURED_TOKENS:]
            short, own = [Tokens(ids, [(len(ids) // 2, len(ids))])], self.parameters.values()
            self.model.compressor = None
            found = compressor.measure(lambda: _summed(self.model(short)), list(own))
            self.model.compressor = compressor
            compressor.bits_by_site = self.ranks.broadcast(
                lambda: allocate_bits(*found, compressor.bits)
            )

    def forward(self, sequences: list[Tokens], **options: Any) -> Any:
        outputs = self.engine(lambda: self.model(sequences, **options))
        if self.scaler and torch.is_grad_enabled():
            self._finite_outputs.append(_summed(outputs).isfinite())
        return outputs

    def backward(self, loss: Tensor) -> None:
        """Accumulate the gradient. A non-finite loss makes it NaN, so the update is skipped."""
        factor: float = self.ranks.world_size  # the ranks' losses are a sum, and ZeRO takes a mean
        if scaler := self.scaler:
            factor *= scaler.scale
            self._finite_losses.append(loss.isfinite())
        with scaler.unscaling(self.parameters.values()) if scaler else nullcontext():
            self.engine.backward(loss * torch.where(loss.isfinite(), factor, math.nan))
        if shards := self.model.base.shards:
            shards.free()

    def update(
        self, accumulate: Callable[[], T], rate: float, freeze_policy: bool = False
    ) -> tuple[T, float | None]:
        """Call `accumulate`, which makes the micro-batches' passes, and take a `step`.

        Returns both their results. If the gradient overflows float16, they are repeated with a
        lower loss scale, so no update is lost.
        """
        scaler_before = replace(self.scaler) if self.scaler else None
        while True:
            self._finite_outputs, self._finite_losses = [], []
            result, norm = accumulate(), self.step(rate, freeze_policy)
            if norm is not None:
                self._updates, self._skips_in_a_row = self._updates + 1, 0
                if self.scaler:
                    self.scaler.count_update()
                return result, norm
            if not (self.scaler and self._overflowed() and self.scaler.back_off()):
                self.scaler = scaler_before  # the scale was not at fault
                self._skip()
                return result, None

    def step(self, rate: float, freeze_policy: bool = False) -> float | None:
        """Apply the gradient, and return its norm before clipping; None if it was not finite."""
        for group in self.optimizer.param_groups:
            group["lr"] = 0.0 if freeze_policy and group["name"] == "policy" else rate
        self.engine.step()
        norm = self._norm_without_zero
        if self.stage and self.engine.was_step_applied():
            norm = float(self.engine.get_global_grad_norm())
        return norm if math.isfinite(norm) else None

    def metrics(self) -> Metrics:
        return {"loss_scale": self.scaler.scale} if self.scaler else {}

    def gathered(self, writing: bool = False) -> AbstractContextManager[Any]:
        """In the block, the trained tensors are unsharded. Every rank must enter it."""
        if self.stage < 3:
            return nullcontext()
        wanted = list(self.parameters.values())
        return deepspeed.zero.GatheredParameters(wanted, 0 if writing else None)

    @contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        """In the block, the policy has these earlier weights."""
        assert isinstance(self.model, Policy)
        with self.gathered(writing=True):
            own = self.model.copy_weights()
            self.model.import_weights(weights.payload)
        yield
        with self.gathered(writing=True):
            self.model.set_weights(own)

    def save(self, state: State) -> None:
        """Every rank must call it, and the first gets the tensors."""
        put = state.put if self.ranks.is_main else lambda kind, tensors: None
        with self.gathered():
            put("weights", self.parameters)
        for key in self._moment_names() if self._updates else ():
            for name, parameter in self.parameters.items():
                if self.stage:
                    moment = deepspeed.utils.safe_get_full_optimizer_state(parameter, key)
                else:
                    moment = self.optimizer.state[parameter][key]
                put(key, {name: moment})
        state.counters |= {"updates": self._updates, "skips_in_a_row": self._skips_in_a_row}
        if self.scaler:
            state.counters["loss_scaler"] = asdict(self.scaler)
        if self.model.compressor and self.model.compressor.bits_by_site:
            state.counters["bits"] = {self.spec.compression: self.model.compressor.bits_by_site}

    def close(self) -> None:
        self.engine.destroy()

    def _overflowed(self) -> bool:
        """Whether only the gradient was not finite, so that a lower loss scale may help."""
        return self._on_all_ranks(self._finite_losses)

    def _on_all_ranks(self, flags: list[Tensor]) -> bool:
        return all(self.ranks.all_gather(all(flags)))

    def _skip(self) -> None:
        """Count an update that was not finite, and end the run if it cannot go on."""
        self._skips_in_a_row += 1
        giving_up = self._skips_in_a_row >= _SKIPS_BEFORE_GIVING_UP
        if self.scaler and not self._on_all_ranks(self._finite_outputs):
            cause = f"the model's activations overflow; {FLOAT16_ADVICE}"
            if giving_up or not self._updates:
                raise RunError(cause)
            notices.post(f"An update was skipped, as {cause}")
        if giving_up:
            raise RunError(
                f"{self._skips_in_a_row} updates in a row had a loss or gradient that was not "
                "finite; check the size of the rewards, or lower train.learning_rate"
            )

    def _restore_moments(self, start: State) -> None:
        if updates := start.counters["updates"]:
            # ZeRO creates the moments in its first update, so make one with a zero gradient.
            self.backward(0 * _summed(self.forward([Tokens([0, 0], [(1, 2)])])))
            self.step(rate=0.0)
            for key in self._moment_names():
                for name, parameter in self.parameters.items():
                    self._set_moment(parameter, key, start.tensors[f"{key}/{name}"])
            for held in self.optimizer.state.values():
                held["step"].fill_(updates)
        self._updates, self._skips_in_a_row = updates, start.counters["skips_in_a_row"]

    def _moment_names(self) -> tuple[str, ...]:
        """The names of Adam's moments, after making sure that DeepSpeed can find them."""
        if self.stage in (1, 2):
            deepspeed_internals.relink_optimizer_states(self.engine.optimizer)
        return "exp_avg", "exp_avg_sq"

    def _set_moment(self, parameter: Any, key: str, whole: Tensor) -> None:
        if self.stage == 0:
            self.optimizer.state[parameter][key].copy_(whole)
        elif self.stage < 3:
            deepspeed.utils.safe_set_full_optimizer_state(parameter, whole, key)
        else:  # the setter above fails on a size that the ranks do not divide
            padded = nn.functional.pad(whole.flatten(), (0, -whole.numel() % self.ranks.world_size))
            own = padded.view(self.ranks.world_size, -1)[self.ranks.rank]
            deepspeed.utils.safe_set_local_optimizer_state(parameter, own, key)

    def _clip_without_zero(self, *_: Any) -> None:
        """Clip, and skip a non-finite update. From stage 1, DeepSpeed does both itself."""
        self._norm_without_zero = float(
            torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.max_norm or math.inf)
        )
        if not math.isfinite(self._norm_without_zero):
            self.optimizer.zero_grad()  # Adam skips parameters with no gradient

    def _zero_settings(self) -> dict[str, Any]:
        """bf16 and fp16 stay off: the base is in its dtype, and the adapters must stay float32."""
        trainable = sum(parameter.numel() for parameter in self.parameters.values())
        bucket = min(trainable + trainable % 2, 2**25)  # the default takes 2 GB
        zero = {"stage": self.stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
        if self.stage == 3:  # a step's passes differ, so prefetching cannot predict them
            idle = ("prefetch_bucket_size", "max_reuse_distance", "param_persistence_threshold")
            zero |= {f"stage3_{name}": 0 for name in idle} | {"overlap_comm": False}
        offloaded = {"none": (), "optimizer": ("optimizer",), "all": ("optimizer", "param")}
        return {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,  # the micro-batches of an update vary in number
            "gradient_clipping": self.max_norm if self.stage else 0.0,
            "zero_force_ds_cpu_optimizer": False,  # which would need a compiler
            "zero_optimization": zero
            | {f"offload_{part}": {"device": "cpu"} for part in offloaded[self.spec.offload]},
        }


def _summed(outputs: Any) -> Tensor:
    """A dummy loss that depends on every trained tensor."""
    return torch.stack([leaf.sum() for leaf in tree_leaves(outputs) if leaf is not None]).sum()
