"""Compiled blocks. Inductor takes a minute, so most tests stop after tracing."""

import sys
import types

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import ray_rlhf
from ray_rlhf.core import notices
from ray_rlhf.core.hardware import Hardware
from ray_rlhf.data.split import split_rows
from ray_rlhf.planning.plan import make_plan
from tests import kit, tiny

TOP = "model.num_layers_unfrozen=2"
BOTH = "rollout.compile=true", "learner.compile=true"


@pytest.fixture
def compiled_by(monkeypatch):
    def replace(backend):
        def compile_with(function, options, real=torch.compile, **others):
            return real(function, backend=backend, **others)

        monkeypatch.setattr(torch, "compile", compile_with)

    torch.compiler.reset()
    yield replace
    torch.compiler.reset()


@pytest.fixture
def graphs(compiled_by):
    """The forward graphs that were traced."""
    found = []

    def forward(graph, _):
        found.append(graph)
        return make_boxed_func(graph)

    compiled_by(aot_autograd(fw_compiler=forward, bw_compiler=lambda own, _: make_boxed_func(own)))
    return found


def gradients(policy, samples):
    logprobs = policy(kit.tokens(samples)).logprobs
    found = torch.autograd.grad(logprobs.sum(), list(policy.trainable["policy"].values()))
    return torch.cat([logprobs, *(gradient.flatten() for gradient in found)])


@pytest.mark.parametrize(("architecture", "kinds"), [("qwen3", 1), ("gemma3_text", 2)])
def test_no_request_compiles_the_sampler_again(tmp_path, graphs, monkeypatch, architecture, kinds):
    layers = {"num_hidden_layers": 4}
    if architecture == "gemma3_text":
        layers["layer_types"] = ["sliding_attention", "full_attention"] * 2
    name = tiny.language_model(tmp_path, architecture, **layers)
    sampler = kit.sampler(kit.settings(name, *BOTH, "rollout.max_new_tokens=12"))
    policy = kit.policy(kit.settings(name))
    requests = [(3, 9, 4), (70, 2, 33, 12, 5), (1,), (2, 2), (16, 17), tuple(range(1, 40))]
    for number, lengths in enumerate(requests):
        kit.disturb(policy)
        prompts = [list(range(10 + n, 10 + 2 * n)) for n in lengths for _ in range(1 + number % 2)]
        samples = kit.draw(sampler, policy, prompts, temperature=[1.0, 0.0, 0.7][number % 3])
        if number % 3 == 0:
            kit.assert_close(kit.sampled_logprobs(samples), policy(kit.tokens(samples)).logprobs)
        monkeypatch.setitem(sys.modules, f"imported_{number}", types.ModuleType("imported"))
    assert not notices.take() and len(graphs) <= kinds and graphs


@pytest.mark.parametrize("activations", ["keep", "recompute"])
def test_no_batch_compiles_the_learner_again(tmp_path, graphs, activations):
    name = tiny.language_model(tmp_path, "llama")
    own = TOP, f"learner.activations={activations}"
    plain = kit.policy(kit.settings(name, *own))
    compiled = kit.policy(kit.settings(name, *own, *BOTH))
    sampler, counts = kit.sampler(kit.settings(name)), []
    for seed in range(3):
        prompts = kit.sharing_prompts(seed)[: 20 - 9 * seed]
        samples = kit.uncached(kit.draw(sampler, prompts=prompts))
        kit.disturb(plain), kit.disturb(compiled)
        kit.assert_close(gradients(compiled, samples), gradients(plain, samples), within=1e-3)
        counts.append(len(graphs))
    assert counts == [2, 2, 2] and not notices.take()  # the trunk's block, and an adapted one


def miscompiling(graph, _):
    return lambda *inputs: [
        one.flip(1) if torch.is_tensor(one) and one.dim() == 3 else one for one in graph(*inputs)
    ]


def without_a_compiler(graph, _):
    raise RuntimeError("No working C++ compiler found")


@pytest.mark.parametrize(
    ("backend", "cause"), [(miscompiling, "differs"), (without_a_compiler, "C++ compiler")]
)
def test_a_faulty_compiler_costs_only_speed(tmp_path, compiled_by, backend, cause):
    compiled_by(backend)
    name = tiny.language_model(tmp_path, "gpt2", num_hidden_layers=2)
    config = kit.settings(name, *BOTH)
    sampler, policy = kit.sampler(config), kit.policy(config)
    for _ in range(2):
        samples = kit.draw(sampler)
        found = gradients(policy, samples)
    said = notices.take()
    assert [text.split()[1] for text in said] == ["sampler", "learner"]
    assert all("without torch.compile" in text and cause in text for text in said)
    eager = kit.settings(name)
    assert kit.response_ids(samples) == kit.response_ids(kit.draw(kit.sampler(eager)))
    kit.assert_close(found, gradients(kit.policy(eager), samples), within=0)


@pytest.mark.long
def test_a_run_that_inductor_compiles_resumes_bit_for_bit(project, capsys):
    own = ["cluster.inline=true", "model.num_layers_unfrozen=-1", "train.schedule=constant"]
    own += ["train.learning_rate=1e-3", "train.warmup_steps=0"]
    eager = ray_rlhf.train("tiny.yaml", [*own, "output_dir=eager"])
    whole = ray_rlhf.train("tiny.yaml", [*own, *BOTH, "output_dir=whole"])
    ray_rlhf.train("tiny.yaml", [*own, *BOTH, "train.steps=2"])
    torch.compiler.reset()
    kit.assert_same_run(ray_rlhf.train("tiny.yaml", [*own, *BOTH]), whole)
    kit.assert_same_run(whole, eager, within=1e-4)
    assert "only speed" not in capsys.readouterr().out


@pytest.mark.parametrize("cuda", [False, True])
def test_auto_compiles_only_a_run_that_repays_it(project, cuda):
    def compiled(config, *overrides):
        config = ray_rlhf.load_config(config, overrides)
        plan = make_plan(config, split_rows(config), project / "tokens")
        resolved = plan.resolved(Hardware(cuda, True, 1), int(cuda)).config
        return resolved.rollout.compile is True, resolved.learner.compile is True

    endless = f"train.steps={10**9}"
    assert compiled("tiny.yaml", "train.steps=100") == (False, False)
    assert compiled("tiny.yaml", endless) == (True, True)
    for steps in (1000, 2000) if cuda else (100, 300):  # on either side of the decision
        given = "tiny.yaml", f"train.steps={steps}"
        open_ended = compiled(*given, "rollout.max_new_tokens=auto")
        assert open_ended == compiled(*given, "rollout.max_new_tokens=256")
    assert compiled("offline.yaml", endless) == (False, True)
    assert compiled("tiny.yaml", endless, "rollout.compile=false") == (False, True)
    assert compiled("tiny.yaml", endless, "learner.activations=compress") == (True, False)
