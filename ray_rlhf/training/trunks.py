"""Sending each rank the trunk outputs of just the rows that it is about to compute."""

from collections.abc import Iterable
from dataclasses import replace

from ray_rlhf.core.records import Sample, TrunkOutput
from ray_rlhf.training.collectives import Ranks


def fetch_trunks(ranks: Ranks, samples: list[Sample], rows: Iterable[int]) -> None:
    """Every rank calls this with its own rows, and their entries in `samples` are replaced.

    A shared prefix is sent once, and not at all to a rank that already has that prompt.
    """
    held = {row: one.response.trunk for row, one in enumerate(samples) if one.response.trunk}
    prompts = {tuple(samples[row].prompt.ids): trunk.prompt for row, trunk in held.items()}
    wanted = {row: tuple(samples[row].prompt.ids) in prompts for row in rows if row not in held}
    everyone = ranks.all_gather((wanted, list(held)))
    holders = {row: rank for rank, (_, own) in reversed(list(enumerate(everyone))) for row in own}

    def outputs_for(asked: dict[int, bool]) -> dict[int, TrunkOutput]:
        return {
            row: replace(held[row], prompt=()) if has_prompt else held[row]
            for row, has_prompt in asked.items()
            if holders.get(row) == ranks.rank
        }

    for source in sorted({holders[row] for asked, _ in everyone for row in asked.keys() & holders}):
        outgoing = [outputs_for(asked) for asked, _ in everyone] if source == ranks.rank else None
        for row, trunk in ranks.scatter(outgoing, source).items():
            prompt = prompts.setdefault(tuple(samples[row].prompt.ids), trunk.prompt)
            samples[row] = samples[row].with_trunk(replace(trunk, prompt=prompt))
