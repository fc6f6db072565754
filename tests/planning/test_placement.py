import json
import os
import random
from collections import Counter
from importlib.resources import files
from pathlib import Path
from unittest.mock import patch

import jsonschema
import pytest
import torch
import yaml

from ray_rlhf import InputError, load_config
from ray_rlhf.cluster.ray_executor import _probe_here
from ray_rlhf.config.vllm import vllm_shares_gpus
from ray_rlhf.core import hardware
from ray_rlhf.core.hardware import Hardware
from ray_rlhf.planning.allocation import allocated
from ray_rlhf.planning.placement import (
    Node,
    find_placements,
    gpus_to_use,
    placements_or_refuse,
    runs_at_once,
)
from ray_rlhf.training.collectives import LOOPBACK, init_process_group, interface_of
from tests import kit

ROOT = Path(__file__).parents[2]
STALE, SFT = "rollout.max_staleness=1", "algorithm=null algorithm.name=sft"


def demo_on(sizes, overrides=""):
    return allocated(load_config("demo", overrides.split()), sizes)


def machines(*sizes):
    return [Node(str(number), 16, gpus, id=str(number)) for number, gpus in enumerate(sizes)]


@pytest.mark.parametrize(
    ("sizes", "overrides", "expected"),
    [
        ([0], "", "l 0:None, r 0:None, s 0:None"),
        ([1], "", "l 0:0, s 0:0"),
        ([2], "", "l 0:0, l 0:1, s 0:0"),
        ([1, 2], "", "l 1:0, l 1:1, l 0:0, s 1:0"),
        ([4], "learner.workers=2", "l 0:0, l 0:1, s 0:2"),
        ([4], "rollout.workers=1", "l 0:0, l 0:1, l 0:2, r 0:3, s 0:3"),
        ([4], "learner.workers=1 rollout.workers=1", "l 0:0, r 0:1, s 0:2"),
        ([4], "train.batch_size=2 rollout.samples_per_prompt=2", "l 0:0, l 0:1, s 0:2"),
        ([3], "scorer.gpus=1", "l 0:0, l 0:1, s 0:2"),
        ([3], "learner.gpus=1", "l 0:0, l 0:1, s 0:2"),
        ([2], "learner.gpus=0.5", "l 0:0, s 0:1"),
        ([2], "rollout.gpus=0", "l 0:0, l 0:1, r 0:None, s 0:0"),
        ([2], "learner.gpus=0", "l 0:None, r 0:0, s 0:1"),
        ([1], STALE, "l 0:0, s 0:0"),
        ([2], STALE, "l 0:0, r 0:1, s 0:1"),
        ([4], STALE, "l 0:0, l 0:1, r 0:2, r 0:3, s 0:2"),
        ([4], f"{STALE} learner.workers=1", "l 0:0, r 0:1, r 0:2, r 0:3, s 0:1"),
        ([0, 2, 2], STALE, "l 1:0, l 1:1, r 2:0, r 2:1, s 2:0"),
        ([1], "learner.zero_stage=3", "l 0:0, r 0:0, s 0:0"),
        ([4], "learner.zero_stage=3", "l 0:0, l 0:1, r 0:2, r 0:3, s 0:2"),
        ([0, 2], "scorer.gpus=0", "l 1:0, l 1:1, s 0:None"),
        ([2], f"{SFT} rewards=[] learner.zero_stage=3", "l 0:0, l 0:1"),
        ([2], SFT, "l 0:0, l 0:1, s 0:0"),
        ([3], f"{SFT} learner.zero_stage=3", "l 0:0, l 0:1, r 0:2, s 0:2"),
    ],
)
def test_auto_placements(sizes, overrides, expected):
    placements = find_placements(demo_on(sum(sizes), overrides), machines(*sizes))
    assert ", ".join(f"{s.role[0]} {s.node.name}:{s.gpu}" for s in placements) == expected


@pytest.mark.parametrize(
    ("sizes", "overrides", "expected", "shared"),
    [
        ([1], "", "l 0:0, r 0:0, s 0:0", True),
        ([2], "", "l 0:0, r 0:1, s 0:1", False),
        ([2], "TP=2 learner.workers=1", "l 0:0, r 0:0, r 0:1, s 0:0", True),
        ([2], "TP=2", "l 0:0, l 0:1, r 0:0, r 0:1, s 0:0", True),
        ([2], "learner.workers=2", "l 0:0, l 0:1, r 0:0, r 0:1, s 0:0", True),
        ([4], "TP=2", "l 0:0, l 0:1, r 0:2, r 0:3, s 0:2", False),
        ([2, 2], "TP=2", "l 0:0, l 0:1, r 1:0, r 1:1, s 1:0", False),
        ([2], "rollout.vllm.urls=[http://a]", "l 0:0, l 0:1, r 0:None, s 0:0", False),
        ([0], "TP=2", "l 0:None, r 0:None, s 0:None", False),
    ],
)
def test_vllm_placements(sizes, overrides, expected, shared):
    overrides = overrides.replace("TP", "rollout.vllm.tensor_parallel")
    config = demo_on(sum(sizes), f"rollout.engine=vllm {overrides}")
    placements = find_placements(config, machines(*sizes))
    assert ", ".join(f"{s.role[0]} {s.node.name}:{s.gpu}" for s in placements) == expected
    assert vllm_shares_gpus(config) == shared


def laid_out(nodes, overrides="", runs=1, **options):
    config = load_config("demo", overrides.split())
    return allocated(config, gpus_to_use(config, nodes, runs, **options))


@pytest.mark.parametrize("gpus", range(1, 10))
@pytest.mark.parametrize("overrides", ["", STALE, "rollout.engine=vllm", "learner.zero_stage=3"])
def test_no_gpu_is_idle_and_by_default_each_has_one_copy_of_the_base(gpus, overrides):
    placements = find_placements(laid_out(machines(gpus), overrides), machines(gpus))
    bases = [one for one in placements if one.role != "scorer"]
    assert {one.gpu for one in bases} == set(range(gpus))
    if not overrides:
        assert [one.role for one in bases] == ["learner"] * gpus
    elif gpus > 1:
        assert len(bases) == gpus and {one.role for one in bases} == {"learner", "rollout"}


def test_a_stored_runs_settings_keep_its_layout_on_more_gpus():
    (stored,) = kit.FORMAT_1.rglob("config.yaml")
    config = load_config(stored, ["learner.gpus=1", "rollout.gpus=1"])
    placements = find_placements(allocated(config, gpus_to_use(config, machines(8))), machines(8))
    assert [(place.role, place.gpu) for place in placements[:-1]] == [
        ("learner", 0),
        ("rollout", 1),
    ]


def test_auto_starts_no_more_ranks_than_there_are_cpus_for():
    nodes = [Node("", 4, 8, id="a")]
    assert laid_out(nodes).learner.workers == 3 and find_placements(laid_out(nodes), nodes)


@pytest.mark.parametrize(
    ("running", "overrides", "at_least", "workers"),
    [
        ([0], "", 0, (2, 0)),
        ([0, 2, 2], "", 0, (4, 0)),
        ([0, 2], "", 4, (4, 0)),  # after losing a node
        ([0], "learner.workers=6", 0, (6, 0)),
        ([0], f"{STALE} learner.workers=2", 0, (2, 2)),
    ],
)
def test_auto_grows_a_cluster_only_as_far_as_the_run_needs(running, overrides, at_least, workers):
    nodes = [*machines(*running), *(Node(f"to be added {n}", 16, 2) for n in range(8))]
    config = laid_out(nodes, overrides, at_least=at_least)
    assert (config.learner.workers, config.rollout.workers) == workers


def test_ranks_on_unequal_gpus_use_what_all_have():
    found = hardware.weakest([Hardware(True, True, 8, 80.0), Hardware(True, False, 16, 15.0)])
    assert (found.fastest_dtype, found.gpu_gb, found.threads) == ("float16", 15.0, 8)


def test_the_process_group_is_told_each_ranks_gpu(monkeypatch):
    """Rank 2 is the second GPU of its node, if the node before has only one."""
    monkeypatch.setattr(hardware, "device", lambda: torch.device("cuda", 1))
    with patch.dict(os.environ), patch("ray_rlhf.training.collectives.dist") as dist:
        init_process_group(None, 2, 3, LOOPBACK)
    backend, options = dist.init_process_group.call_args
    assert backend == ("nccl",) and options["device_id"] == torch.device("cuda:1")


@pytest.mark.parametrize("learners", range(1, 9))
def test_a_vllm_server_on_all_gpus_leaves_no_room_for_two_shards_on_one(learners):
    overrides = f"rollout.engine=vllm rollout.vllm.tensor_parallel=8 learner.workers={learners}"
    placements, load = find_placements(demo_on(8, overrides), machines(8)), Counter()
    for one in placements:
        load[one.gpu] += one.gpus * (one.role != "scorer")
    shards = [one for one in placements if one.role == "rollout"]
    assert sorted(one.gpu for one in shards) == list(range(8)) and max(load.values()) < 1
    assert 1 - min(load.values()) < min(one.gpus for one in shards)


@pytest.mark.parametrize("seed", range(30))
def test_auto_shares_always_fit_and_no_two_ranks_meet(seed):
    draw = random.Random(seed)
    sizes = [draw.choice([1, 2, 4]) for _ in range(draw.randint(1, 2))]
    counts = draw.randint(1, sum(sizes)), draw.randint(0, 6), draw.randint(1, 3)
    overrides = "learner.workers={} rollout.workers={} scorer.workers={}".format(*counts)
    placements, load = find_placements(demo_on(sum(sizes), overrides), machines(*sizes)), Counter()
    for one in placements:
        load[one.node, one.gpu] += one.gpus
    assert len(placements) == sum(counts) and 0 < min(load.values()) <= max(load.values()) < 1.0001
    assert len({(s.node, s.gpu) for s in placements if s.role == "learner"}) == counts[0]


@pytest.mark.parametrize(
    ("nodes", "overrides", "message"),
    [
        (
            [Node("a", 2, 0)],
            "rollout.workers=2 learner.workers=2",
            "needs 5 CPUs (rollout 2, scorer 1, learner 2), but Ray has 2 CPUs",
        ),
        (machines(2), "learner.workers=3", "scorer 1 × 1, learner 3 × 1), but Ray has 2 GPUs"),
        (machines(2), "learner.gpus=0.6 rollout.gpus=0.6 scorer.gpus=0.6", "room for each"),
        (machines(2), "rollout.engine=vllm rollout.vllm.tensor_parallel=4", "4 GPUs of one node"),
    ],
)
def test_a_plan_that_cannot_fit_is_refused_with_each_roles_needs(nodes, overrides, message):
    with pytest.raises(InputError) as refusal:
        placements_or_refuse(demo_on(int(nodes[0].gpus), overrides), nodes)
    assert message in str(refusal.value)


def test_a_node_address_on_no_interface_is_refused():
    assert interface_of("127.0.0.1") == LOOPBACK
    with pytest.raises(InputError, match=r"192\.0\.2\.77, which is on none of its network"):
        interface_of("192.0.2.77")


def test_a_worker_gets_no_more_threads_than_ray_counts_cpus():
    assert _probe_here(gpus_allowed=False, cpus=1)[0].threads == 1


def test_cluster_yaml_passes_rays_schema():
    schema = json.loads((files("ray") / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(yaml.safe_load((ROOT / "cluster.yaml").read_text()), schema)


def test_the_aws_cluster_and_the_image_install_the_sandbox_and_let_it_run():
    cluster = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    (install,) = (line for line in cluster["setup_commands"] if "bubblewrap>=0.7" in line)
    assert f"RUN {install}\n" in (ROOT / "docs/clusters.md").read_text()
    lifted = {option.split()[1] for option in cluster["docker"]["worker_run_options"]}
    assert lifted == {f"{name}=unconfined" for name in ("seccomp", "apparmor", "systempaths")}
    assert "restrict_unprivileged_userns=0" in cluster["initialization_commands"][0]


def test_the_ray_job_gives_ray_the_token_that_it_needs_to_start():
    cluster = yaml.safe_load((ROOT / "jobs/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    # KubeRay refuses authOptions without a version.
    assert f"ray=={cluster['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()


def test_the_ray_jobs_settings_fit_its_cluster():
    job = yaml.safe_load((ROOT / "jobs/rayjob.yaml").read_text())["spec"]
    _, script, recipe, *overrides = job["entrypoint"].split()
    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    nodes = [Node("", int(limits["cpu"]), limits["nvidia.com/gpu"])] * group["replicas"]
    config = allocated(load_config(recipe, overrides), int(sum(node.gpus for node in nodes)))
    assert (ROOT / script).exists() and all(one.gpus for one in find_placements(config, nodes)[:2])


@pytest.mark.parametrize(
    ("sizes", "overrides", "runs"),
    [
        ([8], "", 8),
        ([8], STALE, 4),
        ([8], "learner.workers=2", 4),
        ([2, 2], "scorer.gpus=0", 4),
        ([0, 0, 0], "", 9),
        ([1], "", 1),
    ],
)
def test_as_many_trials_run_at_once_as_fit(sizes, overrides, runs):
    assert runs_at_once(laid_out(machines(*sizes), overrides, 9), machines(*sizes), 9) == runs


def test_fewer_trials_than_gpus_divide_them():
    assert laid_out(machines(8), runs=2).learner.workers == 4
