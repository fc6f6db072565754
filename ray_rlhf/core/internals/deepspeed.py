"""DeepSpeed's private APIs."""

from collections.abc import Iterable
from typing import Any

import deepspeed


def disable_shared_memory_op() -> None:
    """Otherwise DeepSpeed probes for compilers, and its first start on a CPU takes a minute."""
    vars(deepspeed.ops).setdefault("__compatible_ops__", {})["deepspeed_shm_comm"] = False


def reduce_gradients_by_parameter(zero: Any, parameters: Iterable[Any]) -> None:
    """Make a ZeRO-3 optimiser reduce each gradient when it is ready.

    By default it reduces a leaf module's gradients when the gradient of the module's input arrives.
    That never happens in the lowest trained block, and happens twice with a separate critic.
    """
    for hook in (*zero._leaf_module_hooks, *zero._grad_acc_hooks):
        hook.remove()
    for parameter in parameters:
        vars(parameter).pop("ds_z3_leaf_module", None)
    zero.create_reduce_and_remove_grad_hooks()


def relink_optimizer_states(zero: Any) -> None:
    """ZeRO-1 and ZeRO-2 link Adam's moments after the first group's update, and miss the rest."""
    zero._hp_optimizer_states_linked = False
    zero._lazy_init_hp_params_optimizer_state()
