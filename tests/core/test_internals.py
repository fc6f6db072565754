"""The libraries' private APIs still do what `ray_rlhf.core.internals` expects of them.

The functions that need a cluster are tested in cluster/test_on_ray.py, and ZeRO's on ranks in
training/test_ranks.py.
"""

import ast
import re
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
import torch
import transformers as hf

import ray_rlhf
from ray_rlhf.core.internals import torch as torch_internals
from ray_rlhf.core.internals import transformers as transformers_internals
from ray_rlhf.core.records import TrainingExample
from tests import kit, tiny

PACKAGE = Path(ray_rlhf.__file__).parent
LIBRARIES = ["deepspeed", "peft", "ray", "torch", "transformers"]
# Those that Python documents, and our own.
NOT_A_LIBRARYS = {"_asdict", "_current_frames", "_exit", "_fields", "_make", "_replace", "_thread"}
NOT_A_LIBRARYS |= {"_get_running_loop", "_set_running_loop"}  # in asyncio's `__all__`
NOT_A_LIBRARYS |= {"_advice", "_bridge_", "_errors", "_first", "_function", "_in_memory"}
NOT_A_LIBRARYS |= {"_index", "_longest_prompt", "_origin", "_sample", "_scored", "_signal"}


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Import):
            yield from (part for alias in node.names for part in alias.name.split("."))
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr"):
            yield str(getattr(node.args[1], "value", ""))


def test_no_other_module_uses_a_private_name():
    found = {
        (str(path.relative_to(PACKAGE)), name)
        for path in PACKAGE.rglob("*.py")
        for name in private_names(path)
        if re.match(r"_[a-zA-Z]|__ray", name) and name not in NOT_A_LIBRARYS
    }
    modules = {module for module, _ in found}
    assert modules == {f"core/internals/{name}.py" for name in LIBRARIES}, found


@pytest.mark.parametrize("library", LIBRARIES)
def test_each_library_has_an_upper_bound(library):
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
    (requirement,) = (one for one in project["dependencies"] if re.match(rf"{library}\b", one))
    assert ",<" in requirement


def test_ray_is_bound_to_loopback_within_the_block(monkeypatch):
    from ray._private import ray_constants

    from ray_rlhf.core.internals.ray import loopback_only

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    with loopback_only():
        assert ray_constants.ENABLE_RAY_CLUSTER is False
    assert ray_constants.ENABLE_RAY_CLUSTER is True


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_rays_trainer_loses_only_the_callback_for_datasets():
    from ray_rlhf.core.internals.ray import lean_trainer

    ours = lean_trainer()
    own, usual = (
        {type(one).__name__ for one in kind(lambda: None)._create_default_callbacks()}
        for kind in (ours, ours.__base__)
    )
    assert usual - own == {"DatasetsCallback"}


def test_deepspeed_builds_no_shared_memory_op():
    from deepspeed.comm.torch import build_shm_op

    assert build_shm_op() is None


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_gives_adams_moments_for_every_group(gpt2, stage):
    config = kit.settings(gpt2, f"learner.zero_stage={stage}", algorithm={"name": "ilql"})
    learner = kit.learner(config)
    with closing(learner.engine):
        tokens = kit.sample([5, 6], [7, 8]).tokens
        learner.learn_examples([TrainingExample(0, [tokens], 1.0)])
        state = learner.state()
    moved = {name.split("/")[0] for name, moment in state.get("exp_avg").items() if moment.any()}
    assert moved == {"policy", "head"}


@pytest.mark.parametrize("feature", ["avx2", "avx512", "avx512_bf16"])
def test_torch_knows_the_cpus_features(feature):
    assert isinstance(torch_internals.cpu_supports(feature), bool)


@pytest.mark.skipif(not torch_internals.cpu_supports("avx2"), reason="needs an x86 CPU")
def test_onednn_multiplies_by_a_prepacked_weight():
    x, weight = torch.rand(3, 8), torch.rand(5, 8)
    prepacked = torch_internals.onednn_prepack(weight, 3)
    kit.assert_close(torch_internals.onednn_linear(x, prepacked), x @ weight.T)


def test_a_size_that_is_marked_dynamic_compiles_once():
    graphs = []
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph)
    for size in (2, 3):
        torch_internals.mark_dynamic(x := torch.ones(size), 0, usual=2)
        double(x)
    assert len(graphs) == 1


def test_an_axis_that_is_marked_again_loses_its_earlier_bounds():
    """A hybrid's blocks mark the rows' adapter slots in two ways."""
    graphs, x = [], torch.ones(2)
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph)
    for most in range(3, 100):
        torch_internals.mark_dynamic(x, 0, usual=2, most=most)
    torch_internals.mark_dynamic(x, 0, usual=1000)
    assert double(x).tolist() == [2, 2] and len(graphs) == 1


def test_a_tensors_key_changes_when_it_is_written_to():
    x = torch.zeros(4)
    key = torch_internals.data_key(x)
    assert key == torch_internals.data_key(x.view(2, 2)) != torch_internals.data_key(x[1:])
    assert key != torch_internals.data_key(x.add_(1))


def test_hooks_are_skipped_only_within_the_block():
    module = torch.nn.Identity()
    module.register_forward_hook(lambda *_: "hooked")
    with torch_internals.skipping_hooks([module]):
        assert module("plain") == "plain"
    assert module("plain") == "hooked"


def test_transformers_follows_the_attention_that_is_set(gpt2):
    model, ids = tiny.plain(gpt2), torch.tensor([[5, 6]])
    assert transformers_internals.attention_implementation(model.config) == "sdpa"
    transformers_internals.set_attention_implementation(model.config, "eager")
    assert len(model(ids, output_attentions=True).attentions) == 3


def test_transformers_names_t5s_float32_modules(t5):
    assert transformers_internals.float32_module_names(hf.AutoModel.from_pretrained(t5)) == {"wo"}


def test_a_missing_file_is_no_error(gpt2):
    assert transformers_internals.has_file(gpt2, "config.json", "")
    assert not transformers_internals.has_file(gpt2, "config.json", "absent")
