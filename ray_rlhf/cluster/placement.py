"""Which node and card each worker gets. Each takes one CPU, and a share of one card or none."""

import math
from dataclasses import dataclass

from ray_rlhf.config.base import chosen
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import InputError

ORDER = ("learner", "rollout", "scorer")  # in which they start, and so take their cards


@dataclass(frozen=True)
class Node:
    name: str
    cpus: float
    gpus: float
    id: str | None = None  # Ray's; None for a node that the cluster could add
    drives: bool = False  # the driver is here, and with it the user's files


@dataclass(frozen=True)
class Spot:
    role: str
    index: int
    gpus: float
    node: Node
    card: int | None  # counted among the node's free cards

    @property
    def worker(self) -> str:
        return f"{self.role}-{self.index}"


def place(config: Config, nodes: list[Node], runs: int = 1) -> list[Spot] | None:
    """None if they do not fit. Ranks go on as few nodes as may be."""
    cpus = [node.cpus for node in nodes]
    cards = [[1.0] * math.floor(node.gpus) + [round(node.gpus % 1, 4)] for node in nodes]
    by_cards = sorted(range(len(nodes)), key=lambda n: (not nodes[n].id, -nodes[n].gpus))
    by_files = sorted(range(len(nodes)), key=lambda n: (not nodes[n].id, not nodes[n].drives))
    spots = []
    for role, index, gpus in sorted(wanted(config), key=lambda worker: not worker[2]) * runs:
        for n in by_cards if gpus else by_files:
            # As Ray does, take the fullest card that has room.
            room = [(free, card) for card, free in enumerate(cards[n]) if gpus and free >= gpus]
            if cpus[n] >= 1 and (room or not gpus):
                break
        else:
            return None
        cpus[n] -= 1
        card = min(room)[1] if gpus else None
        if card is not None:
            cards[n][card] = round(cards[n][card] - gpus, 4)
        spots.append(Spot(role, index, gpus, nodes[n], card))
    return sorted(spots, key=lambda spot: ORDER.index(spot.role))


def runs_at_once(config: Config, nodes: list[Node], most: int) -> int:
    """At least one."""
    return next((runs for runs in range(1, most) if not place(config, nodes, runs + 1)), most)


def place_or_refuse(config: Config, nodes: list[Node], owner: str = "Ray") -> list[Spot]:
    if spots := place(config, nodes):
        return spots
    has = {"CPU": sum(node.cpus for node in nodes), "GPU": sum(node.gpus for node in nodes)}
    needed = {"CPU": len(wanted(config)), "GPU": sum(gpus for *_, gpus in wanted(config))}
    short = [f"{has[kind]:g} {kind}s" for kind in has if round(needed[kind], 4) > has[kind]]
    lack = f"has {' and '.join(short)}" if short else "has no nodes and cards with room for each"
    raise InputError(f"the run needs {needs(config)}, but {owner} {lack}")


def wanted(config: Config) -> list[tuple[str, int, float]]:
    """(role, index, GPUs) of each worker."""
    roles = [(role, config.roles[role]) for role in ORDER if role in config.roles]
    return [(role, n, chosen(one.gpus)) for role, one in roles for n in range(chosen(one.workers))]


def needs(config: Config) -> str:
    """Such as "3 CPUs (rollout 1, scorer 1, learner 1)"."""
    counts = {role: chosen(one.workers) for role, one in config.roles.items() if one.workers}
    shares = {role: chosen(config.roles[role].gpus) for role in counts if config.roles[role].gpus}
    text = f"{sum(counts.values())} CPUs ({', '.join(f'{r} {n}' for r, n in counts.items())})"
    if shares:
        each = ", ".join(f"{role} {counts[role]} × {share:g}" for role, share in shares.items())
        text += (
            f" and {sum(counts[role] * share for role, share in shares.items()):g} GPUs ({each})"
        )
    return text
