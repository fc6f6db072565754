import json
import random
from collections import Counter
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import yaml

from ray_rlhf import InputError, load_config
from ray_rlhf.cluster.host import _probe_here
from ray_rlhf.cluster.placement import Node, find_placements, placements_or_refuse, runs_at_once
from ray_rlhf.config.vllm import vllm_shares_gpus
from ray_rlhf.training.allocation import allocated
from ray_rlhf.training.collectives import LOOPBACK, interface_of

ROOT = Path(__file__).parents[2]
AUTO = "learner.workers=auto rollout.workers=auto"


def demo_on(sizes, overrides=""):
    return allocated(load_config("demo", overrides.split()), sizes)


def machines(*sizes):
    return [Node(str(number), 16, gpus, id=str(number)) for number, gpus in enumerate(sizes)]


@pytest.mark.parametrize(
    ("sizes", "overrides", "expected"),
    [
        ([1], "", "l 0:0, r 0:0, s 0:0"),
        ([2], "", "l 0:0, r 0:1, s 0:1"),
        ([4], "", "l 0:0, r 0:1, s 0:2"),
        ([1], "rollout.workers=0", "l 0:0, s 0:0"),
        ([2], "rollout.workers=0 learner.workers=auto", "l 0:0, l 0:1, s 0:0"),
        ([4], AUTO, "l 0:0, l 0:1, r 0:2, r 0:3, s 0:2"),
        ([8], AUTO, "l 0:0, l 0:1, l 0:2, l 0:3, r 0:4, r 0:5, r 0:6, r 0:7, s 0:4"),
        ([0, 2, 2], AUTO, "l 1:0, l 1:1, r 2:0, r 2:1, s 2:0"),
        ([0, 2], "scorer.gpus=0", "l 1:0, r 1:1, s 0:None"),
        ([2], "algorithm=null algorithm.name=sft rewards=[] learner.workers=auto", "l 0:0, l 0:1"),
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
        ([2], "TP=2", "l 0:0, r 0:0, r 0:1, s 0:0", True),
        ([2], f"TP=2 {AUTO}", "l 0:0, l 0:1, r 0:0, r 0:1, s 0:0", True),
        ([2], "learner.workers=2 rollout.workers=auto", "l 0:0, l 0:1, r 0:0, r 0:1, s 0:0", True),
        ([4], f"TP=2 {AUTO}", "l 0:0, l 0:1, r 0:2, r 0:3, s 0:2", False),
        ([2, 2], "TP=2", "l 0:0, r 1:0, r 1:1, s 0:1", False),
        ([2], f"rollout.vllm.urls=[http://a] {AUTO}", "l 0:0, l 0:1, r 0:None, s 0:0", False),
        ([0], "TP=2", "l 0:None, r 0:None, s 0:None", False),
    ],
)
def test_vllm_placements(sizes, overrides, expected, shared):
    overrides = overrides.replace("TP", "rollout.vllm.tensor_parallel")
    config = demo_on(sum(sizes), f"rollout.engine=vllm {overrides}")
    placements = find_placements(config, machines(*sizes))
    assert ", ".join(f"{s.role[0]} {s.node.name}:{s.gpu}" for s in placements) == expected
    assert vllm_shares_gpus(config) == shared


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
        ([8], "", 2),
        ([2, 2], "rollout.workers=0 scorer.gpus=0", 4),
        ([0, 0, 0], "", 9),
        ([1], "", 1),
    ],
)
def test_as_many_trials_run_at_once_as_fit(sizes, overrides, runs):
    assert runs_at_once(demo_on(sum(sizes), overrides), machines(*sizes), most=9) == runs
