"""The nodes that a Ray cluster has or could add, and waiting for room on them."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import ray

from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import ClusterBusy
from ray_rlhf.core.internals.ray import autoscaler_node_groups, free_resources
from ray_rlhf.planning.placement import (
    Node,
    Placement,
    Worker,
    describe_needs,
    find_placements,
    placements_or_refuse,
    workers_of,
)

_QUIET_SECONDS = 5  # workers that have just ended take a moment to free their resources
_UNLIMITED_GROUP = 64  # nodes to count for an autoscaler group with no maximum


def live_nodes() -> list[Node]:
    own = ray.get_runtime_context().get_node_id()
    nodes = [
        Node(
            name=f"{node['NodeManagerAddress']} ({node['NodeID'][:6]})",
            cpus=node["Resources"].get("CPU", 0),
            gpus=node["Resources"].get("GPU", 0),
            id=node["NodeID"],
            has_driver=node["NodeID"] == own,
        )
        for node in ray.nodes()
        if node["Alive"]
    ]
    return sorted(nodes, key=lambda node: node.name)


def possible_nodes() -> list[Node]:
    """The live nodes, and those that an autoscaler may add."""
    nodes = live_nodes()
    unmatched = [(node.cpus, node.gpus) for node in nodes]
    for name, resources, most in autoscaler_node_groups():
        size = resources.get("CPU", 0), resources.get("GPU", 0)
        for number in range(most if most >= 0 else _UNLIMITED_GROUP):
            if size in unmatched:
                unmatched.remove(size)
            else:
                nodes.append(Node(f"{name} {number + 1} (to be added)", *size))
    return nodes


def wait_for_room(
    config: Config, say: Callable[[str], None], pause: Callable[[], None]
) -> list[Placement]:
    """Call `pause` until the run's workers fit on the free resources, and return where."""
    began, told, group = time.monotonic(), False, None
    ask_at = began + _QUIET_SECONDS
    with ExitStack() as demand:
        while not (placements := find_placements(config, _free_nodes())):
            now = time.monotonic()
            if now - began > max(config.cluster.wait_seconds, _QUIET_SECONDS):
                raise ClusterBusy(
                    f"the run needs {describe_needs(config)}, which were not free within "
                    f"cluster.wait_seconds ({config.cluster.wait_seconds:g})"
                )
            if now > ask_at and not told:
                busy, told = find_placements(config, live_nodes()), True
                until = "other work leaves them free" if busy else "the cluster has more nodes"
                say(f"Waiting for {describe_needs(config)}, until {until}")
            # A pending placement group makes an autoscaler add nodes. Once it has them, it is
            # removed so that the workers can use them.
            if now > ask_at and not group:
                bundles = [bundle for worker in workers_of(config) for bundle in _bundles(worker)]
                group = ray.util.placement_group(bundles)
                demand.callback(ray.util.remove_placement_group, group)
            if group and ray.util.placement_group_table(group)["state"] == "CREATED":
                demand.close()
                group, ask_at = None, now + _QUIET_SECONDS
            pause()
    return placements


def check_fit(config: Config) -> list[Placement]:
    """Where the workers would go if the cluster were idle and fully grown. Raises if nowhere."""
    return placements_or_refuse(config, possible_nodes())


def start_seconds(config: Config) -> float:
    """How long a worker may take to start, once there was room for it."""
    return max(config.cluster.wait_seconds, 600)


def node_selector(node_id: str | None) -> dict[str, str]:
    """The label selector that pins an actor or a task to one node."""
    return {"ray.io/node-id": str(node_id)}


def _bundles(worker: Worker) -> list[dict[str, float]]:
    """One bundle keeps a vLLM server's GPUs on one node, but above one GPU it must be whole."""
    if worker.shards > 1 and worker.gpus > 0.5:
        return [{"CPU": 1, "GPU": worker.shards}]
    return [{"CPU": 1, "GPU": worker.gpus}, *[{"GPU": worker.gpus}] * (worker.shards - 1)]


def _free_nodes() -> list[Node]:
    free = free_resources()
    left = [(node, free.get(node.id or "", {})) for node in live_nodes()]
    return [replace(node, cpus=has.get("CPU", 0), gpus=has.get("GPU", 0)) for node, has in left]
