"""Which node and GPU each worker gets. A worker takes one CPU, and a share of one GPU or none.
A rollout worker that starts vLLM takes a share of each of its server's GPUs.

This needs no Ray, so `ray-rlhf plan` can use it for machines that do not exist yet.
docs/architecture.md says why a Ray placement group cannot do this job.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ray_rlhf.config.base import not_auto
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import InputError
from ray_rlhf.planning.allocation import allocated, fewest_gpus, has_auto_workers

_ROLES = ("learner", "rollout", "scorer")  # they start, and take their GPUs, in this sequence


@dataclass(frozen=True)
class Node:
    name: str
    cpus: float
    gpus: float
    id: str | None = None  # Ray's; None for a node that the autoscaler could add
    has_driver: bool = False  # and with it the user's files


class Worker(NamedTuple):
    role: str
    number: int
    gpus: float
    shards: int = 0  # the GPUs of its vLLM server, if it has one on GPUs


@dataclass(frozen=True)
class Placement:
    role: str
    number: int
    gpus: float
    node: Node
    gpu: int | None  # its index among the node's free GPUs
    shard: int = 0  # above 0 for the further GPUs of a vLLM server, which take no CPU

    @property
    def name(self) -> str:
        name = f"{self.role}-{self.number}"
        return f"{name}.{self.shard}" if self.shard else name


def find_placements(config: Config, nodes: list[Node], runs: int = 1) -> list[Placement] | None:
    """The workers of so many runs, or None if they do not fit. Ranks go on the fewest nodes."""
    cpus = [node.cpus for node in nodes]
    free = [[1.0] * math.floor(node.gpus) + [round(node.gpus % 1, 4)] for node in nodes]
    by_gpus = sorted(range(len(nodes)), key=lambda n: (not nodes[n].id, -nodes[n].gpus))
    driver_first = sorted(
        range(len(nodes)), key=lambda n: (not nodes[n].id, not nodes[n].has_driver)
    )
    placements = []
    for worker in sorted(workers_of(config), key=lambda worker: not worker.gpus) * runs:
        share = worker.gpus
        for n in by_gpus if share else driver_first:
            room = [(left, gpu) for gpu, left in enumerate(free[n]) if share and left >= share]
            if cpus[n] >= 1 and (len(room) >= max(worker.shards, 1) or not share):
                break
        else:
            return None
        cpus[n] -= 1
        if not share:
            placements.append(Placement(worker.role, worker.number, share, nodes[n], None))
        # The fullest that have room, as Ray will choose.
        for shard, (left, gpu) in enumerate(sorted(room)[: max(worker.shards, 1)]):
            # A shard leaves no room for another, or Ray would put two on one GPU.
            taken = round(share * int(left / share + 1e-6), 4) if worker.shards else share
            free[n][gpu] = round(left - taken, 4)
            placements.append(Placement(worker.role, worker.number, taken, nodes[n], gpu, shard))
    return sorted(placements, key=lambda placement: _ROLES.index(placement.role))


def gpus_to_use(config: Config, nodes: list[Node], runs: int = 1, at_least: int = 0) -> int:
    """The GPUs for which to choose `auto`, if up to so many runs share the nodes.

    `workers: auto` divides the GPUs of the running nodes. It counts nodes that an autoscaler may
    add only until the run has the fewest that it needs, or `at_least`.
    """
    possible = int(sum(node.gpus for node in nodes))
    if not has_auto_workers(config):
        return possible
    running = [node for node in nodes if node.id] or nodes  # `plan` may imagine them all
    needed, count = max(fewest_gpus(config), at_least), sum(node.gpus for node in running)
    for node in nodes:
        if count < needed and node not in running:
            count += node.gpus
    count = min(max(int(count) // runs, needed), possible)
    # Each worker takes a CPU too, and a node may have too few for all its GPUs.
    fitting = (n for n in range(count, 0, -1) if find_placements(allocated(config, n), nodes))
    return next(fitting, count)


def runs_at_once(config: Config, nodes: list[Node], most: int) -> int:
    """How many such runs fit, from 1 to `most`."""
    return next((n for n in range(1, most) if not find_placements(config, nodes, n + 1)), most)


def placements_or_refuse(config: Config, nodes: list[Node], owner: str = "Ray") -> list[Placement]:
    if placements := find_placements(config, nodes):
        return placements
    workers = workers_of(config)
    has = {"CPU": sum(node.cpus for node in nodes), "GPU": sum(node.gpus for node in nodes)}
    needed = {
        "CPU": len(workers),
        "GPU": sum(worker.gpus * max(worker.shards, 1) for worker in workers),
    }
    short = [f"{has[kind]:g} {kind}s" for kind in has if round(needed[kind], 4) > has[kind]]
    lack = f"has {' and '.join(short)}" if short else "has no nodes and GPUs with room for each"
    if (shards := max(worker.shards for worker in workers)) > 1:
        lack += f"; each vLLM server takes {shards} GPUs of one node (rollout.vllm.tensor_parallel)"
    raise InputError(f"the run needs {describe_needs(config)}, but {owner} {lack}")


def workers_of(config: Config) -> list[Worker]:
    return [
        Worker(role, number, not_auto(config.roles[role].gpus), _shards(config, role))
        for role in _ROLES
        if role in config.roles
        for number in range(not_auto(config.roles[role].workers))
    ]


def describe_needs(config: Config) -> str:
    """Such as "3 CPUs (rollout 1, scorer 1, learner 1)"."""
    counts = {
        role: not_auto(settings.workers)
        for role, settings in config.roles.items()
        if settings.workers
    }
    shares = {role: not_auto(config.roles[role].gpus) for role in counts if config.roles[role].gpus}
    text = f"{sum(counts.values())} CPUs ({', '.join(f'{r} {n}' for r, n in counts.items())})"
    if shares:
        counts = {role: count * max(_shards(config, role), 1) for role, count in counts.items()}
        each = ", ".join(f"{role} {counts[role]} × {share:g}" for role, share in shares.items())
        total = sum(counts[role] * share for role, share in shares.items())
        text += f" and {total:g} GPUs ({each})"
    return text


def _shards(config: Config, role: str) -> int:
    rollout = config.rollout
    serves = role == "rollout" and rollout.starts_vllm and rollout.gpus
    return rollout.vllm.tensor_parallel if serves else 0
