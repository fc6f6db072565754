"""An update by two ranks against the same update by one. Each rank runs this module."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor

from ray_rlhf.commands.doctor.random_policy import GROUP, Mismatch, settings
from ray_rlhf.config.to_specs import learner_spec
from ray_rlhf.core import hardware, notices
from ray_rlhf.core.records import Prompt, Response, Sample
from ray_rlhf.training.collectives import LOOPBACK, SINGLE_RANK, Ranks, init_process_group
from ray_rlhf.training.learner import Learner

_RANKS, _STAGES = 2, (2, 3)
_TIMEOUT = 600  # seconds
_TOLERANCE = 1e-3
# With a large epsilon, Adam's first move follows the gradient's size, and not only its sign.
_SETTINGS = "model.dtype=float32", "train.adam_epsilon=1", "train.learning_rate=0.1"


def check_two_ranks(model: Path) -> str:
    """They talk over loopback: by NCCL if each has a GPU, and otherwise by gloo on the CPU."""
    nccl = hardware.gpu_count() >= _RANKS
    with TemporaryDirectory(prefix="ray-rlhf-") as folder:
        _run_ranks(model, Path(folder), nccl)
        found = load_file(Path(folder, "moves.safetensors"))
        given_up = json.loads(Path(folder, "notices.json").read_text())
    expected = _moves(model, _STAGES[0], SINGLE_RANK)
    gap = torch.stack([(moves - expected).norm() for moves in found.values()]).max()
    gap /= expected.norm()
    backend = "NCCL" if nccl else "gloo on the CPU"
    said = f"by {backend}, at ZeRO stages 2 and 3, the weights' moves differ by {gap:.1e}"
    if not gap <= _TOLERANCE:
        raise Mismatch(f"{said}, and rounding explains {_TOLERANCE:g}")
    for text in given_up:
        notices.post(text)
    return said


def _run_ranks(model: Path, folder: Path, nccl: bool) -> None:
    env = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    env |= {"NCCL_NET": "Socket"} if nccl else {"CUDA_VISIBLE_DEVICES": ""}
    env.pop("LOCAL_RANK", None)  # that of this process, if it has had a learner
    with ExitStack() as stack:
        processes = []
        for rank in range(_RANKS):
            log = stack.enter_context((folder / f"{rank}.log").open("w"))
            command = [sys.executable, "-m", __name__, str(model), str(folder), str(rank)]
            process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)  # it would wait for a rank that has failed
            processes.append(process)
        deadline = time.monotonic() + _TIMEOUT
        while (statuses := [process.poll() for process in processes]) != [0] * _RANKS:
            for rank, status in enumerate(statuses):
                if status:
                    lines = (folder / f"{rank}.log").read_text(errors="replace").splitlines()
                    last = [line for line in lines if "Error" in line][-1:] or lines[-1:]
                    raise RuntimeError(f"rank {rank} ended with status {status}: {''.join(last)}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"the ranks did not finish in {_TIMEOUT} seconds")
            time.sleep(0.1)


def _moves(model: Path, stage: int, ranks: Ranks) -> Tensor:
    """How one step of GRPO on fixed samples, of uneven lengths, changes the adapter."""
    samples = []
    for row in range(2 * GROUP):
        prompt, ids = [*range(10, 20 + 7 * (row // GROUP))], [*range(50 + row, 52 + 2 * row)]
        samples.append(Sample(Prompt("", prompt), Response(ids, [0.0] * len(ids), "", True)))
    config = settings(model, *_SETTINGS, f"learner.zero_stage={stage}")
    learner = Learner(learner_spec(config), ranks)

    def weights() -> Tensor:
        with learner.engine.gathered():
            return torch.cat([tensor.detach().flatten() for tensor in learner.policy.trained()])

    with closing(learner.engine):
        before = weights()
        learner.learn(samples, [float(row % 3) for row in range(len(samples))])
        return (weights() - before).cpu()


def _be_a_rank(model: Path, folder: Path, rank: int) -> None:
    torch.set_num_threads(1)
    if torch.cuda.is_available():
        torch.cuda.set_device(rank)
    ranks = init_process_group(
        dist.FileStore(str(folder / "store"), _RANKS), rank, _RANKS, LOOPBACK
    )
    moves = {f"stage {stage}": _moves(model, stage, ranks) for stage in _STAGES}
    given_up = [text for texts in ranks.all_gather(notices.take()) for text in texts]
    if ranks.is_main:
        save_file(moves, folder / "moves.safetensors")
        (folder / "notices.json").write_text(json.dumps(given_up))
    dist.destroy_process_group()


if __name__ == "__main__":
    _be_a_rank(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
