"""The ranks find each other through the relay, so that none has to listen on every interface."""

import os
from typing import Any

import psutil
import ray
import torch
import torch.distributed as dist

from ray_rlhf.training.ranks import LOOPBACK, Ranks, form_group

_stores: list[dist.Store] = []  # torch keeps only the native half of one alive


class _RelayStore(dist.Store):
    def __init__(self, relay: Any) -> None:
        super().__init__()
        self.relay = relay

    def set(self, key: str, value: Any) -> None:
        ray.get(self.relay.post.remote(key, value.encode() if isinstance(value, str) else value))

    def get(self, key: str) -> bytes:
        return ray.get(self.relay.wait_for.remote(key))

    def add(self, key: str, value: int) -> int:
        return ray.get(self.relay.add.remote(key, value))

    def check(self, keys: list[str]) -> bool:
        return ray.get(self.relay.has.remote(keys))

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)

    def clone(self) -> dist.Store:
        return self


def join_ranks(relay: Any, rank: int, count: int) -> Ranks:
    """They talk on the interface that Ray uses, where gloo would go by the host's name."""
    if torch.cuda.is_available() and (cards := ray.get_gpu_ids()):
        torch.cuda.set_device(os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(str(cards[0])))
    if count == 1:
        return form_group(dist.HashStore(), 0, 1, LOOPBACK)
    own, interfaces = ray.util.get_node_ip_address(), psutil.net_if_addrs().items()
    names = (name for name, found in interfaces if any(one.address == own for one in found))
    _stores.append(_RelayStore(relay))
    return form_group(_stores[-1], rank, count, next(names, LOOPBACK))
