"""One rank of several, without Ray: `python -m tests.training.ranked JOBS RANK COUNT`.

JOBS is a JSON list of [config, overrides], each trained as `train` would.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import ray_rlhf
from ray_rlhf.cluster.inline import InlineHost, InlineWorkers
from ray_rlhf.data.disk_dataset import temporary_file
from ray_rlhf.data.split import split_rows
from ray_rlhf.records import Prompt, Response, Sample, TrunkOutput
from ray_rlhf.runs.folder import RunFolder
from ray_rlhf.runs.interrupts import Interrupts
from ray_rlhf.runs.resuming import find_start
from ray_rlhf.runs.supervising import Supervisor
from ray_rlhf.training import loop
from ray_rlhf.training.collectives import LOOPBACK, init_process_group
from ray_rlhf.training.lora_init import with_stored_init
from ray_rlhf.training.plan import make_plan
from ray_rlhf.training.trunks import fetch_trunks


class Host(InlineHost):
    def __init__(self, ranks):
        self.ranks = ranks

    def run(self, plan, start, folder, next_command):
        return loop.run(plan, InlineWorkers(plan.config), start, next_command, self.ranks)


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


def train(host, config):
    folder = RunFolder(config.output_dir)
    with temporary_file() as tokens_path:
        plan = host.resolve(
            make_plan(config, split_rows(config), tokens_path), Interrupts().next_command
        )
        saved = host.ranks.broadcast(lambda: find_start(plan, folder, False).checkpoint)
        if host.ranks.is_main:
            folder.start(plan.config, None, resuming=bool(saved))
            Supervisor(host, plan, folder, saved, print, Interrupts()).run()
        else:
            if plan.config.corrects:
                plan = with_stored_init(plan, folder.path, folder.uri)
            assert not list(host.run(plan, saved and saved.snapshot, None, bool))


if __name__ == "__main__":
    torch.set_num_threads(1)
    jobs, rank, count = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    ranks = init_process_group(dist.FileStore(f"{jobs}.store", count), rank, count, LOOPBACK)
    check_trunks(ranks)
    for name, overrides in json.loads(jobs.read_text()):
        train(Host(ranks), ray_rlhf.load_config(name, overrides))
