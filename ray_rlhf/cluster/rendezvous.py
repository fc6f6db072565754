"""Forming the ranks' process group through our key-value store, which opens no port of its own."""

import os
from typing import Any

import ray
import torch
import torch.distributed as dist

from ray_rlhf.cluster.services import KeyValueStore, Services
from ray_rlhf.training.collectives import LOOPBACK, Ranks, init_process_group, interface_of

_stores: list[dist.Store] = []  # torch holds a reference only to a store's C++ half


class _TorchStore(dist.Store):
    def __init__(self, services: Services) -> None:
        super().__init__()
        self.call = services.call

    def set(self, key: str, value: Any) -> None:
        self.call(KeyValueStore.set, key, value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        return self.call(KeyValueStore.get, key)

    def add(self, key: str, value: int) -> int:
        return self.call(KeyValueStore.add, key, value)

    def check(self, keys: list[str]) -> bool:
        return self.call(KeyValueStore.has, keys)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)

    def clone(self) -> dist.Store:
        return self


def join_ranks(services: Services, rank: int, world_size: int) -> Ranks:
    """The ranks use the same network interface as Ray. gloo would choose one by the host's name."""
    if torch.cuda.is_available() and (gpus := ray.get_gpu_ids()):
        torch.cuda.set_device(os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(str(gpus[0])))
    if world_size == 1:
        return init_process_group(dist.HashStore(), 0, 1, LOOPBACK)
    interface = os.environ.get("GLOO_SOCKET_IFNAME") or interface_of(ray.util.get_node_ip_address())
    _stores.append(_TorchStore(services))
    return init_process_group(_stores[-1], rank, world_size, interface)
