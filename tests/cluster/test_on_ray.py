"""Runs on one cluster, which these tests share. Its head has no CPU, and each brings its nodes."""

import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import groupby
from pathlib import Path

import psutil
import pytest
import ray
from ray import tune
from ray.core.generated.autoscaler_pb2 import ClusterConfig
from ray.job_submission import JobSubmissionClient

import ray_rlhf
from examples import tune_tuner
from ray_rlhf.cluster.session import ray_session
from ray_rlhf.core.internals.ray import free_resources, is_restarting, ping, reload_auth_token
from tests import kit
from tests.cluster.rig import RAY, ROOT, Rig, until
from tests.rollout.stand_in import serving

UNSHARE = ["unshare", "--mount", "--map-root-user"]
KILLING = """
import os, re, signal
from pathlib import Path
HERE = Path(__file__).parent
VICTIMS = {1: "rollout-1", 2: "scorer-0", 3: "learner-1"}
def vowels(responses, trainer_state):
    from letters import VOWELS
    logs, step = HERE / "runs/tiny/logs", trainer_state.global_step
    if step in VICTIMS and not (note := logs / f"{step}.killed").exists():
        note.touch()
        (HERE / "letters.py").write_text("VOWELS = ''")  # which no new worker may get
        pid = re.findall(r"process (\\d+)", (logs / f"{VICTIMS[step]}.log").read_text())[-1]
        os.kill(int(pid), signal.SIGKILL if step % 2 else signal.SIGSTOP)
    return [sum(map(text.count, VOWELS)) for text in responses]
"""
CHECKING = """
import os
from beside import VOWELS
def vowels(responses):
    assert os.environ["HF_TOKEN"] == "hf_secret"
    return [sum(map(text.count, VOWELS)) for text in responses]
"""


@pytest.fixture(scope="module")
def shared_rig():
    rig = Rig()
    with closing(rig), pytest.MonkeyPatch.context() as patch:
        for name, value in rig.for_drivers.items():
            patch.setenv(name, value)
        reload_auth_token()
        with ray.init(rig.address, log_to_driver=False):
            yield rig


@pytest.fixture
def rig(shared_rig):
    yield shared_rig
    try:
        until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources().get("CPU"))
    finally:
        shared_rig.lose_nodes()
        until(lambda: "CPU" not in ray.cluster_resources())


def add_node(rig, **sizes):
    rig.add_node(**sizes)
    until(lambda: sum(node["Alive"] for node in ray.nodes()) > len(rig.nodes))


def lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def test_a_plan_that_can_never_fit_is_refused(project, rig):
    add_node(rig, cpus=2)
    until(lambda: 2 in [node.get("CPU") for node in free_resources().values()])
    needs = r"needs 5 CPUs \(rollout 2, scorer 1, learner 2\), but Ray has 2 CPUs"
    with pytest.raises(ray_rlhf.InputError, match=needs):
        ray_rlhf.train("tiny.yaml", ["rollout.workers=2", "learner.workers=2"])


def test_rays_private_state_shows_an_actor_that_cannot_restart(rig):
    add_node(rig, cpus=1)
    actor = ray.remote(type("Idle", (), {})).options(num_cpus=1, max_restarts=-1).remote()
    assert ray.get(ping(actor)) and not is_restarting(actor)
    rig.lose_nodes()
    until(lambda: is_restarting(actor))
    ray.kill(actor)


@pytest.mark.long
def test_workers_land_as_planned_and_their_deaths_change_nothing(project, rig, capsys):
    """benchmarks/chaos.py kills and freezes every role."""
    add_node(rig, cpus=3, gpus=2)
    add_node(rig, cpus=3, gpus=1)
    logs = project / "runs/tiny/logs"
    Path("letters.py").write_text("VOWELS = 'aeiou'")
    Path("killing.py").write_text(KILLING)
    maths = ["algorithm={name: ppo, epochs: 1}", "rollout.max_staleness=1", "train.steps=5"]
    maths += ["train.learning_rate=1e-3", "train.checkpoint_every=2", "cluster.stall_seconds=10"]
    workers = ["learner.workers=2", "learner.zero_stage=3", "rollout.workers=2"]
    planned = kit.command("plan", "tiny.yaml", *maths, *workers).stdout
    inline = ray_rlhf.train("tiny.yaml", [*maths, "output_dir=inline", "cluster.inline=true"])
    run = ray_rlhf.train("tiny.yaml", [*maths, *workers, "rewards.0.path=killing.py:vowels"])

    kit.assert_same_run(run, inline, within=2e-5)
    printed = capsys.readouterr().out
    assert "rollout-1 died" in printed and "scorer-0 has been frozen for 10 s" in printed
    assert "Going back to step 2, as a learner rank died" in printed
    placements = re.findall(r"(\w+-\d) +127.0.0.1 \((\w+)\) +(\w+)", planned)
    assert [gpu for *_, gpu in placements] == ["0", "1", "0", "0", "CPU"]
    for worker, node, gpu in placements:
        landed = re.findall(
            r"on node (\w+) with GPUs \['?9?(\d?)", (logs / f"{worker}.log").read_text()
        )
        # After the learner's death they are all placed anew, on whatever is free by then.
        assert set(landed[:-1]) == {(node, gpu.replace("CPU", ""))}
        assert bool(landed[-1][1]) == (gpu != "CPU")


def test_a_trainer_on_two_ranks_runs_closures_here_and_outlives_a_rank(project, rig, capsys):
    add_node(rig, cpus=4)
    seen = []

    def recording(responses):
        seen.extend(responses)
        return [len(text) / 10 for text in responses]

    given = ["train.checkpoint_every=2", "train.adam_epsilon=1e-4", "data.eval=null"]
    rewards = [recording, {"type": "function", "path": "mine.py:vowels"}]
    on_ray = [*given, "learner.workers=2", "train.steps=4"]
    with ray_rlhf.Trainer("tiny.yaml", on_ray, rewards=rewards) as trainer:
        for step in range(4):
            samples = trainer.sample(trainer.batch())
            scores = trainer.score(samples)
            assert seen[-16:] == [sample.text for sample in samples]
            if step == 3:
                log = (trainer.output_dir / "logs/learner-1.log").read_text()
                # As when memory runs out, Ray Train's own actors die too.
                own = ("ray::TrainController", "ray::PlacementGroupCleaner")
                actors = [p for root in (rig.head, *rig.nodes) for p in root.children(True)]
                actors = [p for p in actors if " ".join(p.cmdline()).startswith(own)]
                assert len(actors) >= len(own)
                for actor in actors:
                    actor.kill()
                os.kill(int(re.findall(r"process (\d+)", log)[-1]), signal.SIGKILL)
            trainer.learn(samples, scores)
    assert "Taking steps 3 to 3 again" in capsys.readouterr().out
    inline = [*given, "train.steps=4", "output_dir=inline", "cluster.inline=true"]
    expected = ray_rlhf.train("tiny.yaml", inline, rewards=rewards)
    kit.assert_same_run(trainer.output_dir, expected, within=2e-5)


def test_by_default_each_gpu_of_unequal_nodes_has_one_rank_that_also_samples(project, rig):
    add_node(rig, cpus=3, gpus=2)
    add_node(rig, cpus=1, gpus=1)
    given = ["train.steps=2", "train.learning_rate=1e-3"]
    run = ray_rlhf.train("tiny.yaml", given)
    logs = {log.stem: log.read_text() for log in (run / "logs").glob("*-?.log")}
    assert sorted(logs) == ["learner-0", "learner-1", "learner-2", "scorer-0"]
    places = {re.search(r"on node .*", text)[0] for text in logs.values()}
    assert len([place for place in places if "GPUs []" not in place]) == 3
    inline = ray_rlhf.train("tiny.yaml", [*given, "output_dir=inline", "cluster.inline=true"])
    kit.assert_same_run(run, inline, within=2e-5)


@pytest.mark.long
def test_vllm_spans_the_learners_gpu_and_sleeps_while_it_learns(project, rig, gpt2):
    add_node(rig, cpus=3, gpus=2)
    given = ["rollout.vllm.tensor_parallel=2", "rollout.max_staleness=1", "data.eval=null"]
    with serving(gpt2) as server:
        given += ["train.steps=2", "train.batch_size=4", "learner.workers=1", *server.started]
        run = ray_rlhf.train("tiny.yaml", given)
    (start,) = server.starts
    assert sorted(start["environment"]["CUDA_VISIBLE_DEVICES"].split(",")) == ["90", "91"]
    calls = [path for path, _ in groupby(path for path, _ in server.calls if path != "/health")]
    step = ["/v1/load_lora_adapter", "/v1/completions", "/v1/unload_lora_adapter", "/sleep?level=1"]
    assert calls == ["/started", *step, "/wake_up", *step]
    assert all(one["policy/logprob_gap"] < 1e-5 for one in kit.json_lines(run / "metrics.jsonl"))
    assert not psutil.pid_exists(start["pids"][0])


@pytest.mark.long
def test_episodes_on_a_node_that_lacks_the_users_code_equal_those_inline(project, rig):
    hide = [*UNSHARE, "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', project / "code"]
    (project / "code").mkdir()
    can_hide = shutil.which("unshare") and subprocess.run([*hide, "true"]).returncode == 0
    add_node(rig, cpus=3, prefix=hide if can_hide else ())
    shutil.copy(ROOT / "tests/envs/user_code.py", project / "code")
    given = ["env={path: 'code/user_code.py:Vowels', tools: 'code/user_code.py:add'}"]
    given += ["data.system_prompt=Use add.", "train.steps=2", "train.learning_rate=1e-3"]
    inline = ray_rlhf.train("tiny.yaml", [*given, "output_dir=inline", "cluster.inline=true"])
    kit.assert_same_run(ray_rlhf.train("tiny.yaml", given), inline, within=1e-4)


@pytest.mark.long
def test_a_run_waits_for_a_cluster_to_grow_and_outlives_a_node(project, rig, capsys):
    def report(**autoscaler):
        config = ClusterConfig(**autoscaler).SerializeToString()
        ray._private.worker.global_worker.gcs_client.report_cluster_config(config)

    def autoscale():
        for loses in (True, False):
            until(
                lambda: "PENDING" in [g["state"] for g in ray.util.placement_group_table().values()]
            )
            rig.add_node(cpus=1)
            if loses:
                until(lambda: lines(project / "runs/offline/metrics.jsonl") > 12)
                rig.lose_nodes()

    inline = ray_rlhf.train("offline.yaml", ["train.steps=60", "output_dir=inline"])
    report(node_group_configs=[{"name": "workers", "resources": {"CPU": 1}, "max_count": 1}])
    try:
        with ThreadPoolExecutor() as pool:
            scaled = pool.submit(autoscale)
            run = ray_rlhf.train("offline.yaml", ["train.steps=60", "cluster.inline=false"])
            scaled.result()
    finally:
        report()
    printed = capsys.readouterr().out
    assert printed.count("Waiting for 1 CPUs (learner 1), until the cluster has more nodes") == 2
    assert "Going back to step" in printed
    kit.assert_same_run(run, inline, within=1e-4)


@pytest.mark.long
def test_a_sweep_with_room_for_one_trial_keeps_its_workers_and_gives_all_back(project, rig, capsys):
    """The fixture checks the last."""
    add_node(rig, cpus=3)
    sweep = {
        "base": "offline.yaml",
        # One held-out row has no standard error, so any lead stops a trial.
        "settings": {
            "cluster.inline": False,
            "learner.workers": 2,
            "eval": {"every": 1, "max_rows": 1},
        },
        "search": "grid",
        "space": {"train.learning_rate": {"choice": [1e-3, 1e-6, 2e-3]}},
    }
    folder = ray_rlhf.sweep(sweep)
    assert "3 trials to run on 1 group of workers" in capsys.readouterr().out
    ended = [(row["status"], row["steps"]) for row in kit.csv_rows(folder / "trials.csv")]
    assert ended == [("finished", "3"), ("stopped", "1"), ("finished", "3")]
    logs = [log.read_text() for log in folder.glob("trials/*/logs/learner-1.log")]
    assert len(logs) == 3 and len({re.search(r"process \d+", log)[0] for log in logs}) == 1
    actors = {actor["ActorClassName"] for actor in ray._private.state.actors().values()}
    assert "TrainController" in actors and not [name for name in actors if "Autoscaling" in name]
    alone = ray_rlhf.train("offline.yaml", ["train.learning_rate=2e-3"])
    kit.assert_same_run(folder / "trials/003", alone, within=2e-5)


@pytest.mark.parametrize("layout", [kit.long({"learner.workers": 2, "rollout.workers": 0}), {}])
def test_a_batch_of_trials_outlives_one_that_fails(project, rig, layout):
    """With two ranks, the failure takes the workers down, and the others start again."""
    add_node(rig, cpus=3)
    Path("faulty.py").write_text(
        "import ray_rlhf\n"
        "class Faulty(ray_rlhf.Algorithm):\n"
        "    def advantages(self, experience):\n"
        "        assert self.settings.kl_coef != 0.2, 'mine'\n"
        "        return experience.scores - 3\n"
        "    def loss(self, outputs, targets):\n"
        "        return -targets.advantages * outputs.logprobs\n"
    )
    settings = {"algorithm": {"name": "custom", "path": "faulty.py:Faulty"}, **layout}
    settings |= {"cluster.max_restarts": 0, "train.steps": 2, "train.adam_epsilon": 1e-4}
    space = {"algorithm.kl_coef": [0.1, 0.2, 0.3]}
    sweep = {"base": "tiny.yaml", "settings": settings, "search": "grid", "scheduler": "none"}
    sweep["space"] = {name: {"choice": values} for name, values in space.items()}
    folder = ray_rlhf.sweep(sweep | {"batch_trials": 3})
    rows = kit.csv_rows(folder / "trials.csv")
    assert [row["status"] for row in rows] == ["finished", "failed", "finished"] and "mine" in rows[
        1
    ]["cause"]
    inline = ["output_dir=alone", "cluster.inline=true", "learner.workers=1"]
    alone = ray_rlhf.train(folder / "trials/003/config.yaml", inline)
    kit.assert_same_run(folder / "trials/003", alone, within=2e-5)


def test_a_trial_that_the_users_own_tuner_stops_is_a_run_and_leaves_no_process(project, rig):
    add_node(rig, cpus=1)  # so the trials take turns
    with Path("mine.py").open("a") as file:
        file.write(f"import os\nos.makedirs(f'{project}/{{os.getpid()}}.pid', exist_ok=True)")
    space = {"train.learning_rate": tune.grid_search([1e-2, 1e-9])}
    given = ["train.steps=8", "eval.every=4"]
    good, weak = (
        one.metrics for one in tune_tuner.main("tiny.yaml", *given, space=space, samples=1)
    )
    assert (good["step"], weak["step"]) == (8, 4) and good["eval/reward"] > weak["eval/reward"]
    trials = [int(file.stem) for file in project.glob("*.pid")]
    assert len(trials) == 2
    until(lambda: not any(map(psutil.pid_exists, trials)), seconds=30)

    run = Path(weak["run"])
    assert run.parent == project / "runs/tiny"
    assert ray_rlhf.evaluate(run)["eval/reward"] == pytest.approx(weak["eval/reward"])
    ray_rlhf.train(run / "config.yaml", ["train.steps=8"])
    assert [one["step"] for one in kit.json_lines(run / "metrics.jsonl")] == [*range(1, 9)]

    def with_workers(config):
        with ray_session(None, cpus=1, gpus=0):
            pass

    stored = tune.RunConfig(storage_path=str(project))
    (result,) = tune.Tuner(with_workers, run_config=stored).fit()
    assert "set cluster.inline=true" in str(result.error)


def test_a_job_resumes_from_s3_and_can_be_stopped(project, rig, s3, monkeypatch):
    """Where the system allows it, the node cannot see the folder that holds the user's files."""
    hide = [*UNSHARE, "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', project]
    can_hide = shutil.which("unshare") and subprocess.run([*hide, "true"]).returncode == 0
    add_node(rig, cpus=2, prefix=hide if can_hide else ())
    Path("mine.py").write_text(CHECKING)
    Path("beside.py").write_text("VOWELS = 'aeiou'")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    upload = project.parent / "upload"
    for name in ("ray_rlhf", "jobs"):
        shutil.copytree(ROOT / name, upload / name, ignore=shutil.ignore_patterns("__pycache__"))
    passed = {
        k: v for k, v in os.environ.items() if k.startswith(("AWS_", "HF_TOKEN", "XDG_CACHE"))
    }
    settings = [str(project / "tiny.yaml"), "rollout.workers=0", "train.checkpoint_every=2"]
    settings.append(f"output_dir={s3}/run")

    def job(action, *arguments):
        command = [RAY, "job", action, f"--address={rig.jobs}", *arguments]
        done = subprocess.run(command, env=rig.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def here(steps):
        ray_rlhf.train(settings[0], [*settings[1:], f"train.steps={steps}", "cluster.inline=true"])

    def saved():
        names = " ".join(kit.stored(f"{s3}/run"))
        return [int(step) for step in re.findall(r"step-(\d+)/manifest", names)]

    here(steps=2)
    # The driver alone gets the credentials, so that it has to pass them on.
    train = ["env", *(f"{name}={value}" for name, value in passed.items()), sys.executable]
    train += ["jobs/train.py", *settings, "train.steps=100000"]
    job("submit", f"--working-dir={upload}", "--no-wait", "--submission-id=one", "--", *train)
    client = JobSubmissionClient(rig.jobs)
    until(lambda: max(saved()) > 2 or client.get_job_status("one").is_terminal())
    job("stop", "one")
    assert "Resuming from the checkpoint of step 2" in client.get_job_logs("one")
    reached = max(saved())
    assert reached > 2, client.get_job_logs("one")
    here(steps=reached + 2)

    inline = ray_rlhf.train(settings[0], [f"train.steps={reached + 2}", "cluster.inline=true"])
    copy = kit.download(f"{s3}/run", project / "copy")
    kit.assert_same_run(copy, inline, within=1e-4)
    assert not any(b"hf_secret" in p.read_bytes() for p in copy.rglob("*") if p.is_file())
