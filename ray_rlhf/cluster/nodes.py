"""The nodes that a Ray cluster has or could add, and waiting for room on them."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import ray
from ray._private import state

from ray_rlhf.cluster.placement import Node, Spot, needs, place, place_or_refuse, wanted
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import Crowded

_QUIET_SECONDS = 5  # workers that have just ended take a moment to give their share back
_MOST_OF_A_KIND = 64  # for a group of nodes with no limit


def live_nodes() -> list[Node]:
    own = ray.get_runtime_context().get_node_id()
    nodes = [
        Node(
            name=f"{node['NodeManagerAddress']} ({node['NodeID'][:6]})",
            cpus=node["Resources"].get("CPU", 0),
            gpus=node["Resources"].get("GPU", 0),
            id=node["NodeID"],
            drives=node["NodeID"] == own,
        )
        for node in ray.nodes()
        if node["Alive"]
    ]
    return sorted(nodes, key=lambda node: node.name)


def possible_nodes() -> list[Node]:
    """The live ones, and those that an autoscaler may add."""
    nodes, autoscaler = live_nodes(), state.state.get_cluster_config()
    unmatched = [(node.cpus, node.gpus) for node in nodes]
    for group in autoscaler.node_group_configs if autoscaler else ():
        size = group.resources.get("CPU", 0), group.resources.get("GPU", 0)
        for number in range(group.max_count if group.max_count >= 0 else _MOST_OF_A_KIND):
            if size in unmatched:
                unmatched.remove(size)
            else:
                nodes.append(Node(f"{group.name} {number + 1} (to be added)", *size))
    return nodes


def wait_for_room(
    config: Config, say: Callable[[str], None], pause: Callable[[], None]
) -> list[Spot]:
    began, told, group = time.monotonic(), False, None
    ask_at = began + _QUIET_SECONDS
    with ExitStack() as demand:
        while not (spots := place(config, _free_nodes())):
            now = time.monotonic()
            if now - began > max(config.cluster.wait_seconds, _QUIET_SECONDS):
                raise Crowded(
                    f"the run needs {needs(config)}, which were not free within "
                    f"cluster.wait_seconds ({config.cluster.wait_seconds:g})"
                )
            if now > ask_at and not told:
                busy, told = place(config, live_nodes()), True
                until = "other work leaves them free" if busy else "the cluster has more nodes"
                say(f"Waiting for {needs(config)}, until {until}")
            # An autoscaler acts on this request. Once met, it makes way for the workers.
            if now > ask_at and not group:
                bundles = [{"CPU": 1, "GPU": gpus} for *_, gpus in wanted(config)]
                group = ray.util.placement_group(bundles)
                demand.callback(ray.util.remove_placement_group, group)
            if group and ray.util.placement_group_table(group)["state"] == "CREATED":
                demand.close()
                group, ask_at = None, now + _QUIET_SECONDS
            pause()
    return spots


def check_fit(config: Config) -> list[Spot]:
    """Where the workers would go with the cluster idle, and grown as far as it needs."""
    return place_or_refuse(config, possible_nodes())


def pinned(node_id: str | None) -> dict[str, str]:
    """A label selector."""
    return {"ray.io/node-id": str(node_id)}


def _free_nodes() -> list[Node]:
    free = state.available_resources_per_node()
    left = [(node, free.get(node.id, {})) for node in live_nodes()]
    return [replace(node, cpus=has.get("CPU", 0), gpus=has.get("GPU", 0)) for node, has in left]
