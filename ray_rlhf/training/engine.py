"""The optimiser, on DeepSpeed ZeRO. All that is particular to DeepSpeed is in this file."""

import io
import logging
import math
import os
from contextlib import redirect_stdout
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ray_rlhf.config.settings import Config
from ray_rlhf.errors import RunError
from ray_rlhf.models.roles import Overlaid
from ray_rlhf.records import Tokens

# DeepSpeed prints as it loads, and then logs to a stream of its own.
with redirect_stdout(io.StringIO()):
    import deepspeed
logging.getLogger("DeepSpeed").handlers.clear()
logging.getLogger("DeepSpeed").propagate = True
# Otherwise its first start on a CPU compiles this op, which takes a minute and a compiler.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

_SKIPS_BEFORE_GIVING_UP = 10


class Engine:
    def __init__(self, model: Overlaid, config: Config) -> None:
        self.stage, self.max_norm = config.learner.zero_stage, config.train.max_grad_norm or 0.0
        self.model, self.parameters = model, model.trained()
        groups = [
            {"name": name, "params": list(parameters.values())}
            for name, parameters in model.trainable.items()
            if parameters
        ]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=config.train.weight_decay)
        if self.stage == 0:
            self.optimizer.register_step_pre_hook(self._guard_plain_step)
        _form_group(model.model.device)
        self.engine, *_ = deepspeed.initialize(
            model=model, optimizer=self.optimizer, config=self._settings()
        )
        model.eval()  # DeepSpeed switches dropout on
        self._plain_norm, self._skips_in_a_row = math.nan, 0

    def forward(self, sequences: list[Tokens]) -> Any:
        return self.engine(sequences)

    def backward(self, loss: Tensor) -> None:
        """Add to the gradient. A loss that is not finite spoils it, so the update is skipped."""
        self.engine.backward(loss * torch.where(loss.isfinite(), 1.0, math.nan))

    def step(self, rate: float, hold_policy: bool = False) -> float | None:
        """Update, and return the gradient's norm before clipping; None if it was not finite."""
        for group in self.optimizer.param_groups:
            group["lr"] = 0.0 if hold_policy and group["name"] == "policy" else rate
        self.engine.step()
        norm = float(self.engine.get_global_grad_norm()) if self.stage else self._plain_norm
        self._skips_in_a_row = 0 if math.isfinite(norm) else self._skips_in_a_row + 1
        if self._skips_in_a_row == _SKIPS_BEFORE_GIVING_UP:
            raise RunError(
                f"{self._skips_in_a_row} updates in a row had a loss or gradient that was not "
                "finite; check the size of the rewards, or lower train.learning_rate"
            )
        return norm if math.isfinite(norm) else None

    def close(self) -> None:
        self.engine.destroy()

    def _guard_plain_step(self, *_: Any) -> None:
        """From stage 1, DeepSpeed reports the norm and skips a bad update itself."""
        self._plain_norm = float(
            torch.nn.utils.clip_grad_norm_(self.parameters, self.max_norm or math.inf)
        )
        if not math.isfinite(self._plain_norm):
            self.optimizer.zero_grad()  # Adam passes over parameters with no gradient

    def _settings(self) -> dict[str, Any]:
        """bf16 stays off: the base is in its dtype already, and the adapters must stay float32."""
        trainable = sum(parameter.numel() for parameter in self.parameters)
        bucket = min(trainable + trainable % 2, 2**25)  # the default takes 2 GB
        return {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,  # the micro-batches of an update vary in number
            "gradient_clipping": self.max_norm if self.stage else 0.0,
            "zero_optimization": {
                "stage": self.stage,
                "reduce_bucket_size": bucket,
                "allgather_bucket_size": bucket,
            },
        }


def _form_group(device: torch.device) -> None:
    """A group of one rank. Its store is in memory: torch's usual one listens on every interface."""
    os.environ.setdefault("LOCAL_RANK", str(device.index or 0))
    if not dist.is_initialized():
        loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
