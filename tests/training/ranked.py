"""One rank of several, without Ray: `python -m tests.training.ranked JOBS RANK COUNT`.

JOBS is a JSON list of [config, overrides]. Rank 0 trains each, and the others serve its calls.
"""

import json
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import ray_rlhf
from examples import grpo_by_hand
from ray_rlhf.cluster import inline
from ray_rlhf.cluster.workers import build_rank
from ray_rlhf.core.records import Prompt, Response, Sample, TrunkOutput
from ray_rlhf.training.collectives import LOOPBACK, init_process_group
from ray_rlhf.training.model_runner import fetch_trunks

STORED = []  # each chunk's trunk outputs, which only rank 0 can fetch


class Workers(inline.InlineWorkers):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        if self.ranks_sample:
            self.sampler_count = self.rank.ranks.world_size

    def close(self, clean=True):
        self.rank.ranks.broadcast(lambda: None)
        super().close(clean)

    def _serve(self, *call):
        return super()._serve(*self.rank.ranks.broadcast(lambda: call))

    def _start_samplers(self, *arguments):
        return [map(stored, stream) for stream in super()._start_samplers(*arguments)]


def stored(chunk):
    STORED.append([response.trunk for response in chunk.responses.values()])
    return chunk.without_trunks().with_trunks_in(len(STORED) - 1)


def build_everywhere(ranks, *arguments):
    return build_rank(*ranks.broadcast(lambda: arguments), ranks, STORED.__getitem__)


def serve_one_run(ranks):
    rank = build_everywhere(ranks)
    while call := ranks.broadcast(None):
        list(rank.serve(*call))
    rank.close()


def check_trunks(ranks):
    """The first rank holds 6 groups of 4 under one system prompt; each gets its own rows alone."""
    system, samples = torch.zeros(9, 2), []
    for group in range(6):
        prompt = system, torch.full((3, 2), group)
        for row in range(4 * group, 4 * group + 4):
            trunk = TrunkOutput(prompt, torch.full((1, 2), row), None) if ranks.is_main else None
            samples.append(Sample(Prompt("", [group]), Response([1], [0.0], "", True, trunk)))
    own = range(8 * ranks.rank, 8 * ranks.rank + 8)
    for rows in own[::2], own:
        fetch_trunks(ranks, samples, rows)
    trunks = {row: one.response.trunk for row, one in enumerate(samples) if one.response.trunk}
    assert ranks.is_main or list(trunks) == list(own)
    for row, trunk in trunks.items():
        assert torch.cat(trunk.between(8, 13))[:, 0].tolist() == [0, *[row // 4] * 3, row]
    assert len({id(piece) for row in own for piece in trunks[row].prompt}) == 1 + 2


if __name__ == "__main__":
    torch.set_num_threads(1)
    jobs, rank, count = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    ranks = init_process_group(dist.FileStore(f"{jobs}.store", count), rank, count, LOOPBACK)
    check_trunks(ranks)
    inline.InlineWorkers, inline.build_rank = Workers, partial(build_everywhere, ranks)
    for name, overrides in json.loads(jobs.read_text()):
        if not ranks.is_main:
            serve_one_run(ranks)
        elif name == "by hand":
            grpo_by_hand.main("tiny.yaml", *overrides, "cluster.inline=true")
        else:
            ray_rlhf.train(name, [*overrides, "cluster.inline=true"])
