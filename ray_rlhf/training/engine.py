"""The optimiser, on DeepSpeed ZeRO. All that is particular to DeepSpeed is in this file."""

import io
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from typing import Any

import torch
import torch.distributed as dist
from numpy.random import SeedSequence
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ray_rlhf import hardware
from ray_rlhf.config.settings import Config
from ray_rlhf.data.stream import Purpose
from ray_rlhf.errors import RunError
from ray_rlhf.importing import hidden
from ray_rlhf.models.anatomy import decoder_blocks
from ray_rlhf.models.compression import Compressor, allot
from ray_rlhf.models.policy import Policy
from ray_rlhf.models.roles import Overlaid
from ray_rlhf.records import Tokens, Weights
from ray_rlhf.training.ranks import ALONE, LOOPBACK, Ranks, form_group
from ray_rlhf.training.state import State

# DeepSpeed prints as it loads, and then logs to a stream of its own. It would load MLflow too,
# which is slow and reports its use.
with redirect_stdout(io.StringIO()), hidden("mlflow"):
    import deepspeed
logging.getLogger("DeepSpeed").handlers.clear()
logging.getLogger("DeepSpeed").propagate = True
# Otherwise it probes for compilers, and its first start on a CPU compiles an op for a minute.
vars(deepspeed.ops).setdefault("__compatible_ops__", {})["deepspeed_shm_comm"] = False

_SKIPS_BEFORE_GIVING_UP = 10
_MEASURE_EVERY, _MEASURED_TOKENS = 128, 128  # for adaptive compression; also at steps 1, 2, 4, ...


class _Managed(nn.Module):
    """What DeepSpeed sees of a model: the trained tensors and, to shard them, its blocks.

    The embeddings and the output head stay whole on every rank. The head runs once for each chunk
    of tokens, and ranks differ in how many they have.
    """

    def __init__(self, model: Overlaid, sharded: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(decoder_blocks(model.model) if sharded else ())
        for block in self.blocks:  # gathered whole, since overlays are read and never called
            deepspeed.utils.set_z3_leaf_module(block, True)
        inside = set(self.blocks.parameters())
        for parameter in inside:  # DeepSpeed takes them as bytes
            parameter.data = parameter.data.contiguous()
        for number, parameter in enumerate(model.trained()):
            if parameter not in inside:
                self.register_parameter(f"trained_{number}", parameter)

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class Engine:
    def __init__(
        self, model: Overlaid, config: Config, ranks: Ranks = ALONE, start: State | None = None
    ) -> None:
        self.model, self.ranks, self.settings = model, ranks, config.learner
        self.stage, self.max_norm = config.learner.zero_stage, config.train.max_grad_norm or 0.0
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
        fused = hardware.device().type == "cuda" and config.learner.offload == "none"
        decay = config.train.weight_decay
        self.optimizer = torch.optim.AdamW(groups, weight_decay=decay, fused=fused or None)
        if self.stage == 0:
            self.optimizer.register_step_pre_hook(self._guard_plain_step)
        if not dist.is_initialized():
            form_group(dist.HashStore(), 0, 1, LOOPBACK)
        self.managed = _Managed(model, sharded=self.stage == 3)
        self.engine, *_ = deepspeed.initialize(
            model=self.managed, optimizer=self.optimizer, config=self._zero_settings()
        )
        if self.stage == 3:
            self._reduce_by_tensor()
        model.eval()  # DeepSpeed switches dropout on
        self._plain_norm, self._updates, self._skips_in_a_row = math.nan, 0, 0
        if config.learner.activations == "compress":
            model.compressor = Compressor(
                config.learner.compression, model.branch, hardware.device()
            )
            bits = start.counters.get("bits", {}) if start else {}
            model.compressor.allotted = bits.get(config.learner.compression, {})
        if start:
            self._restore_moments(start)

    def begin(self, step: int, example: Tokens) -> None:
        """Before each step. The rounding of activations follows from its number."""
        if not (compressor := self.model.compressor):
            return
        entropy = self.model.config.seed, Purpose.ROUNDING, step, self.ranks.index
        compressor.generator.manual_seed(SeedSequence(entropy).generate_state(1).item())
        due = step % _MEASURE_EVERY == 0 or step.bit_count() == 1 or not compressor.allotted
        if compressor.adaptive and due and self.model.branch:
            ids = example.ids[-_MEASURED_TOKENS:]
            short, own = [Tokens(ids, [(len(ids) // 2, len(ids))])], self.parameters.values()
            self.model.compressor = None
            found = compressor.measure(lambda: _summed(self.model(short)), list(own))
            self.model.compressor = compressor
            compressor.allotted = self.ranks.from_first(lambda: allot(*found, compressor.bits))

    def forward(self, sequences: list[Tokens], **options: Any) -> Any:
        return self.engine(lambda: self.model(sequences, **options))

    def backward(self, loss: Tensor) -> None:
        """Add to the gradient. A loss that is not finite spoils it, so the update is skipped."""
        # The ranks' losses are meant as a sum, and ZeRO takes their mean.
        self.engine.backward(loss * torch.where(loss.isfinite(), self.ranks.count, math.nan))

    def step(self, rate: float, hold_policy: bool = False) -> float | None:
        """Update, and return the gradient's norm before clipping; None if it was not finite."""
        for group in self.optimizer.param_groups:
            group["lr"] = 0.0 if hold_policy and group["name"] == "policy" else rate
        self.engine.step()
        norm = self._plain_norm
        if self.stage and self.engine.was_step_applied():
            norm = float(self.engine.get_global_grad_norm())
        if math.isfinite(norm):
            self._updates, self._skips_in_a_row = self._updates + 1, 0
            return norm
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= _SKIPS_BEFORE_GIVING_UP:
            raise RunError(
                f"{self._skips_in_a_row} updates in a row had a loss or gradient that was not "
                "finite; check the size of the rewards, or lower train.learning_rate"
            )
        return None

    def gathered(
        self, frozen_too: bool = False, writing: bool = False
    ) -> AbstractContextManager[Any]:
        """The trained tensors at their full size. Every rank must ask."""
        if self.stage < 3:
            return nullcontext()
        wanted = self.managed.parameters() if frozen_too else self.parameters.values()
        return deepspeed.zero.GatheredParameters(list(wanted), 0 if writing else None)

    @contextmanager
    def under(self, weights: Weights) -> Iterator[None]:
        """With a policy's earlier weights in place of its own."""
        assert isinstance(self.model, Policy)
        with self.gathered(writing=True):
            own = self.model.copy_weights()
            self.model.import_weights(weights.payload)
        yield
        with self.gathered(writing=True):
            self.model.set_weights(own)

    def save(self, state: State) -> None:
        with self.gathered():
            state.put("weights", self.parameters)
        for key in self._linked_moments() if self._updates else ():
            for name, parameter in self.parameters.items():
                if self.stage:
                    moment = deepspeed.utils.safe_get_full_optimizer_state(parameter, key)
                else:
                    moment = self.optimizer.state[parameter][key]
                state.put(key, {name: moment})
        state.counters |= {"updates": self._updates, "skips_in_a_row": self._skips_in_a_row}
        if self.model.compressor and self.model.compressor.allotted:
            state.counters["bits"] = {self.settings.compression: self.model.compressor.allotted}

    def close(self) -> None:
        self.engine.destroy()

    def _reduce_by_tensor(self) -> None:
        """ZeRO-3 reduces a block that it gathers whole when its input's gradient arrives.

        The lowest trained block's never does, and with a separate critic each one's does twice.
        """
        zero = self.engine.optimizer
        for hook in (*zero._leaf_module_hooks, *zero._grad_acc_hooks):
            hook.remove()
        for parameter in self.parameters.values():
            vars(parameter).pop("ds_z3_leaf_module", None)
        zero.create_reduce_and_remove_grad_hooks()

    def _restore_moments(self, start: State) -> None:
        if updates := start.counters["updates"]:
            # ZeRO has nowhere to put them before its first update, so it makes one of nothing.
            self.backward(0 * _summed(self.forward([Tokens([0, 0], [(1, 2)])])))
            self.step(rate=0.0)
            for key in self._linked_moments():
                for name, parameter in self.parameters.items():
                    self._set_moment(parameter, key, start.tensors[f"{key}/{name}"])
            for held in self.optimizer.state.values():
                held["step"].fill_(updates)
        self._updates, self._skips_in_a_row = updates, start.counters["skips_in_a_row"]

    def _linked_moments(self) -> tuple[str, ...]:
        """Stages 1 and 2 look for the moments after one group's update, and so miss the rest."""
        if self.stage in (1, 2):
            self.engine.optimizer._hp_optimizer_states_linked = False
            self.engine.optimizer._lazy_init_hp_params_optimizer_state()
        return "exp_avg", "exp_avg_sq"

    def _set_moment(self, parameter: Any, key: str, whole: Tensor) -> None:
        if self.stage == 0:
            self.optimizer.state[parameter][key].copy_(whole)
        elif self.stage < 3:
            deepspeed.utils.safe_set_full_optimizer_state(parameter, whole, key)
        else:  # where the setter above fails on a size that the ranks do not divide
            padded = nn.functional.pad(whole.flatten(), (0, -whole.numel() % self.ranks.count))
            own = padded.view(self.ranks.count, -1)[self.ranks.index]
            deepspeed.utils.safe_set_local_optimizer_state(parameter, own, key)

    def _guard_plain_step(self, *_: Any) -> None:
        """From stage 1, DeepSpeed reports the norm and skips a bad update itself."""
        self._plain_norm = float(
            torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.max_norm or math.inf)
        )
        if not math.isfinite(self._plain_norm):
            self.optimizer.zero_grad()  # Adam passes over parameters with no gradient

    def _zero_settings(self) -> dict[str, Any]:
        """bf16 stays off: the base is in its dtype already, and the adapters must stay float32."""
        trainable = sum(parameter.numel() for parameter in self.parameters.values())
        bucket = min(trainable + trainable % 2, 2**25)  # the default takes 2 GB
        zero = {"stage": self.stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
        if self.stage == 3:  # the passes of a step differ, so what comes next cannot be foreseen
            idle = ("prefetch_bucket_size", "max_reuse_distance", "param_persistence_threshold")
            zero |= {f"stage3_{name}": 0 for name in idle} | {"overlap_comm": False}
        offloaded = {"none": (), "optimizer": ("optimizer",), "all": ("optimizer", "param")}
        return {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,  # the micro-batches of an update vary in number
            "gradient_clipping": self.max_norm if self.stage else 0.0,
            "zero_force_ds_cpu_optimizer": False,  # which would need a compiler
            "zero_optimization": zero
            | {f"offload_{part}": {"device": "cpu"} for part in offloaded[self.settings.offload]},
        }


def _summed(outputs: Any) -> Tensor:
    """A loss that reaches every trained tensor."""
    return torch.stack([one.sum() for one in tree_leaves(outputs) if one is not None]).sum()
