"""Each kind of input is changed in turn under each command, which refuses it by name or is pinned.

A sweep's only trial serves as the run and as the pipeline's stage too, so each project trains once.
"""

import json
import shutil
from contextlib import ExitStack, contextmanager
from datetime import date
from pathlib import Path

import datasets
import huggingface_hub
import pyarrow.parquet
import pytest
from safetensors.torch import load_file, save_file

import ray_rlhf
from ray_rlhf.cluster.inline import InlineExecutor
from ray_rlhf.core.errors import WorkerLost
from tests import kit, tiny

RUN, OLD, NEW = "out/trials/001", "a" * 40, "b" * 40
MODELS = ("base", "adapter", "template", "judge", "teacher")
CODE = {
    "score.py": "def score(responses):\n    from marks import VOWELS\n"
    "    return [sum(map(text.count, VOWELS)) for text in responses]\n",
    "marks/__init__.py": "from .letters import VOWELS\n",
    "marks/letters.py": "VOWELS = 'aeiou'\n",
    "mine.py": "import ray_rlhf\nclass Plain(ray_rlhf.Algorithm):\n"
    "    def advantages(self, experience): return experience.scores\n",
    "watch.py": "class Watch:\n    def on_step(self, step, metrics): pass\n",
    "game.py": "class Game:\n    def reset(self): pass\n"
    "    def step(self, text): return '', len(text), True\n",
}


class Length:
    """A reward that is passed in memory, and counts its calls."""

    def __init__(self):
        self.scale, self.calls = 1, 0

    def __call__(self, responses):
        self.calls += 1
        return [self.scale * len(text) for text in responses]


def write_rows(path, prompts, answer="a"):
    columns = {"answer": [answer] * 4, "added": [date(2024, 1, 1)] * 4}
    pyarrow.parquet.write_table(pyarrow.table({"prompt": prompts} | columns), path)


def write_models(folder, gpt2):
    for name in "base", "teacher", "template":
        shutil.copytree(gpt2, folder / name)
    tiny.peft_adapter(folder / "adapter", gpt2)
    tiny.chat_tokenizer().save_pretrained(folder / "template")
    tiny.classifier(folder / "judge", tiny.tokenizer(), num_labels=1)
    write_rows(folder / "rows.parquet", kit.PROMPTS)
    write_rows(folder / "held.parquet", kit.EVAL_PROMPTS)


def publish(folder):
    """Move the inputs into the hub's cache, beside a later commit that holds only rubbish."""
    for name in (*MODELS, "rows"):
        repository = folder / f"cache/{'datasets' if name == 'rows' else 'models'}--me--{name}"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs/main").write_text(OLD)
        if name == "rows":
            (folder / name).mkdir()
            (folder / name / "README.md").touch()
            (folder / "rows.parquet").rename(folder / name / "rows.parquet")
        first = Path(shutil.move(folder / name, repository / "snapshots" / OLD))
        for file in shutil.copytree(first, first.with_name(NEW)).iterdir():
            file.write_text("rubbish")


def cached_data_set(name, subset, revision, **options):
    """`datasets` asks the hub for a listing, even of what is in its cache."""
    file = huggingface_hub.hf_hub_download(
        name, "rows.parquet", repo_type="dataset", revision=revision
    )
    return {"train": pyarrow.parquet.read_table(file).to_pylist()}


def settings_of(kind):
    at = "me/" if kind == "hub" else "./"
    shared = {
        "lora": {"rank": 2},
        "data": {"train": "me/rows" if kind == "hub" else "rows.parquet", "eval": "held.parquet"},
        "rollout": {"max_new_tokens": 2, "samples_per_prompt": 2},
        "train": {"steps": 1, "batch_size": 4, "learning_rate": 0.01},
        "cluster": {"inline": True},
        "seed": 0,
        "output_dir": RUN,
    }
    model = {"name": f"{at}base", "dtype": "float32", "chat_template": f"{at}template"}
    if kind == "code":
        rewards = [
            {"type": "function", "path": "score.py:score"},
            ray_rlhf.FunctionReward.of(Length()),
        ]
        algorithm = {"name": "custom", "path": "mine.py:Plain"}
        own = {"rewards": rewards, "algorithm": algorithm, "callbacks": ["watch.py:Watch"]}
        return shared | own | {"model": model}
    if kind == "env":
        return shared | {
            "model": model,
            "algorithm": {"name": "grpo"},
            "env": {"path": "game:Game"},
        }
    return shared | {
        "model": model | {"adapter": f"{at}adapter"},
        "algorithm": {"name": "distill", "teacher": f"{at}teacher"},
        "rewards": [{"type": "model", "name": f"{at}judge"}],
    }


def sweep(settings):
    space = {"seed": {"choice": [0]}}
    return ray_rlhf.sweep({"base": settings, "space": space, "search": "grid", "output_dir": "out"})


def stage(settings):
    return ray_rlhf.train(settings | {"output_dir": "out/trials", "stages": {"001": {}}})


def evaluate(settings):
    own = [reward for reward in settings.get("rewards", ()) if isinstance(reward, dict)]
    in_memory = len(own) < len(settings.get("rewards", ()))
    return ray_rlhf.evaluate(
        RUN, ["rewards.1={type: function, path: 'score.py:score'}"] * in_memory
    )


COMMANDS = {
    "train": ray_rlhf.train,
    "stage": stage,
    "sweep": sweep,
    "eval": evaluate,
    "generate": lambda settings: ray_rlhf.generate(RUN, "the"),
    "export": lambda settings: (ray_rlhf.export(RUN, "merged") / "model.safetensors").read_bytes(),
}
TRAINING = ("train", "stage", "sweep")


@pytest.fixture(scope="module")
def projects():
    """By kind: the folder and the settings of a trained project, and what each command gave."""
    return {}


@pytest.fixture
def enter(projects, tmp_path_factory, gpt2, monkeypatch):
    def enter(kind):
        folder = projects[kind][0] if kind in projects else tmp_path_factory.mktemp(kind)
        monkeypatch.chdir(folder)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(folder / "cache"))
        monkeypatch.setattr(datasets, "load_dataset", cached_data_set)
        if kind not in projects:
            write_models(folder, gpt2)
            if kind == "hub":
                config = json.loads((file := folder / "adapter/adapter_config.json").read_text())
                file.write_text(json.dumps(config | {"base_model_name_or_path": "me/base"}))
                publish(folder)
            (folder / "marks").mkdir()
            for name, source in CODE.items():
                Path(name).write_text(source)
            sweep(settings := settings_of(kind))
            projects[kind] = folder, settings, {}
        return projects[kind][1:]

    return enter


@contextmanager
def edited(name, edit):
    before = Path(name).read_bytes()
    edit(Path(name))
    try:
        yield
    finally:
        Path(name).write_bytes(before)


def retrained(folder):
    """One matrix in the middle of the file changes, as after merging an adapter of one block."""

    def edit(path):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        matrices = sorted(name for name in tensors if tensors[name].dim() == 2)
        tensors[matrices[len(matrices) // 2]] += 0.1
        save_file(tensors, path, {"format": "pt"})

    return lambda settings: edited(next(Path(folder).glob("*.safetensors")), edit)


def rewritten(name, old="", new="raise SystemExit\n"):
    return lambda settings: edited(
        name, lambda path: path.write_text(path.read_text().replace(old, new, 1))
    )


def other_gold(name, prompts):
    return lambda settings: edited(name, lambda path: write_rows(path, prompts, answer="b"))


def pushed(name):
    return lambda settings: edited(
        next(Path("cache").glob(f"*--{name}/refs/main")), lambda path: path.write_text(NEW)
    )


@contextmanager
def rescaled(settings):
    reward = settings["rewards"][1].function
    reward.scale = 2
    try:
        yield
    finally:
        reward.scale = 1


EVERY = (*TRAINING, "eval", "generate", "export")
SCORING = (*TRAINING, "eval")
# The project, the change, the name under which it is refused, and the commands that use the input.
# A restart refuses a changed model. It is pinned to all else, and so is each command to a commit.
INPUTS = {
    "the base's weights": ("local", retrained("base"), "model.name has", EVERY),
    "the base's config": (
        *("local", rewritten("base/config.json", "1e-05", "0.1")),
        *("model.name's config.json", EVERY),
    ),
    "the base's tokenizer": (
        *("local", rewritten("base/tokenizer_config.json", "<start>", "<pad>")),
        *("model.name's tokenizer", TRAINING),
    ),
    "a template": (
        *("local", rewritten("template/chat_template.jinja", "", "{# #}")),
        *("model.chat_template's tokenizer", TRAINING),
    ),
    "an adapter": ("local", retrained("adapter"), "model.adapter has", TRAINING),
    "a reward model": ("local", retrained("judge"), "rewards.0.name has", SCORING),
    "a teacher": ("local", retrained("teacher"), "algorithm.teacher has", SCORING),
    "gold answers": (
        "local",
        other_gold("rows.parquet", kit.PROMPTS),
        "data.train's col",
        TRAINING,
    ),
    "held-out answers": (
        *("local", other_gold("held.parquet", kit.EVAL_PROMPTS)),
        *("data.eval has", ("sweep", "eval")),
    ),
    "a reward's file": ("code", rewritten("score.py", "sum(", "-sum("), "path's score.py", SCORING),
    "an imported module": ("code", rewritten("marks/letters.py"), "marks/letters.py", SCORING),
    "an object": ("code", rescaled, "rewards.1.path's code", TRAINING),
    "an algorithm": ("code", rewritten("mine.py", "scores", "scores * 0"), "mine.py", SCORING),
    "a callback": ("code", rewritten("watch.py", "pass", "1 / 0"), None, ()),
    "an env module": (
        *("env", rewritten("game.py", "len(text)", "1 / 0")),
        *("env.path's game.py", (*SCORING, "generate")),
    ),
    **{f"a commit of the {name}": ("hub", pushed(name), None, ()) for name in (*MODELS, "rows")},
}


def contents():
    files = (path for path in Path(RUN).rglob("[!.]*") if path.is_file())
    return {path: path.read_bytes() for path in files}


@pytest.mark.parametrize("name", INPUTS)
def test_each_command_refuses_a_changed_input_by_name_or_is_pinned(enter, name):
    kind, change, refusal, users = INPUTS[name]
    (settings, results), before = enter(kind), contents()
    for command, call in COMMANDS.items():
        if command in users:
            with change(settings), pytest.raises(ray_rlhf.InputError, match=refusal):
                call(settings)
        else:
            if command not in results:
                results[command] = call(settings)
            with change(settings):
                assert call(settings) == results[command], command
        assert contents() == before, command


@pytest.mark.parametrize("name", [name for name in INPUTS if name != "an object"])
def test_restarted_workers_refuse_a_changed_model_and_are_pinned_to_the_rest(
    enter, monkeypatch, name
):
    kind, change, refusal, _ = INPUTS[name]
    (settings, _), usual = enter(kind), InlineExecutor.start

    def dying(*arguments):
        monkeypatch.setattr(InlineExecutor, "start", usual)
        changes.enter_context(change(settings))
        raise WorkerLost("a worker died")

    monkeypatch.setattr(InlineExecutor, "start", dying)
    again = settings | {"output_dir": f"restarted/{name}"}
    with ExitStack() as changes:
        if kind == "local" and "answers" not in name:
            with pytest.raises(ray_rlhf.InputError, match=f"since the run began, {refusal}"):
                ray_rlhf.train(again)
        else:
            kit.assert_same_run(ray_rlhf.train(again), Path(RUN))


def test_a_revision_that_is_given_is_used_and_another_is_refused(enter):
    settings, _ = enter("hub")
    stored = ray_rlhf.load_config(f"{RUN}/config.yaml")
    pins = stored.model.adapter_revision, stored.rewards[0].revision, stored.data.train.revision
    assert {*pins, stored.algorithm.teacher_revision, stored.model.chat_template_revision} == {OLD}
    with pushed("judge")(settings), pytest.raises(ray_rlhf.InputError, match="me/judge"):
        ray_rlhf.train(settings, ["rewards.0.revision=main"])
    with pytest.raises(ray_rlhf.InputError, match=f"model.revision is {NEW}"):
        ray_rlhf.generate(RUN, "the", [f"model.revision={NEW}"])
    replaced = ray_rlhf.load_config(f"{RUN}/config.yaml", ["rewards.0.name=me/other"])
    assert replaced.rewards[0].revision is None and replaced.model.revision == OLD


def test_an_adapter_is_refused_on_another_base_but_not_on_a_copy_of_its_own(enter):
    settings, _ = enter("local")
    plain = settings | {"output_dir": "other"}
    for adapter in RUN, f"{RUN}/adapter", "./adapter":
        given = ["model.name=./teacher", f"model.adapter={adapter}"]
        with retrained("teacher")(settings), pytest.raises(ray_rlhf.InputError) as refusal:
            ray_rlhf.train(plain, given)
        assert "model.adapter" in str(refusal.value) and "was trained on" in str(refusal.value)
    assert ray_rlhf.generate(RUN, "the", ["model.name=./teacher"]) == ray_rlhf.generate(RUN, "the")
    with retrained("teacher")(settings):
        assert ray_rlhf.train(plain, [*given, "model.allow_other_base=true"]).is_dir()
        with pytest.raises(ray_rlhf.InputError, match="was trained on"):
            ray_rlhf.generate(RUN, "the", ["model.name=./teacher"])


def test_a_sweep_keeps_its_code_and_never_mixes_rewards(project):
    source = "def vowels(responses): return [{}] * len(responses)"
    Path("mine.py").write_text(source.format(1))

    class Edit:
        def on_end(self, run):
            Path("mine.py").write_text(source.format(2))

    given = {"base": "tiny.yaml", "settings": {"cluster.inline": True, "train.steps": 1}}
    given |= {"search": "grid", "space": {"lora.rank": {"choice": [1, 2]}}}
    table = ray_rlhf.sweep(given, callbacks=Edit) / "trials.csv"
    assert [float(row["eval/reward"]) for row in kit.csv_rows(table)] == [1, 1]
    with pytest.raises(ray_rlhf.InputError, match=r"mine\.py has other content.*not compare"):
        ray_rlhf.sweep(given, ["train.resume=force"])
    with pytest.raises(ray_rlhf.InputError, match=r"differ in rewards\.0\.weight"):
        ray_rlhf.sweep(given, ["output_dir=new", "space.rewards.0.weight={choice: [1, 2]}"])
