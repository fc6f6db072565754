"""The CUDA paths, on a simulated device."""

import threading

import pytest
import torch

import ray_rlhf
from ray_rlhf.core import notices
from ray_rlhf.models.attention import flash
from tests import cuda, kit, tiny
from tests.cuda import simulated_cuda

INLINE = ["cluster.inline=true", "train.steps=2", "train.learning_rate=1e-3"]
RUNS = {
    "ppo": ("tiny.yaml", "algorithm={name: ppo, epochs: 1, critic: separate}"),
    "grpo": ("tiny.yaml", "rollout.workers=0", "rewards.1={type: model, name: judge}"),
    "rloo": ("tiny.yaml", "algorithm.name=rloo", "learner.activations=recompute"),
    "gspo": ("tiny.yaml", *kit.DAPO, "algorithm.loss=gspo", "algorithm.entropy_coef=0.1"),
    "distill": ("tiny.yaml", "algorithm={name: distill, teacher: teacher, aggregation: sequence}"),
    "kto": ("offline.yaml", "algorithm.name=kto"),
    "sft": ("offline.yaml", "learner.zero_stage=0"),
    "dpo": ("offline.yaml", "algorithm.name=dpo"),
    "ilql": ("offline.yaml", "algorithm.name=ilql"),
    "reward_model": ("offline.yaml", "algorithm.name=reward_model"),
}


def test_the_device_refuses_mixed_tensors_and_counts_reads():
    with simulated_cuda() as device:
        there = torch.ones(3, device="cuda")
        assert there.is_cuda and (there * 2).tolist() == [2, 2, 2] and device.reads == 1
        with pytest.raises(AssertionError, match="on the CPU and on the device"):
            there + torch.ones(3)


@pytest.mark.parametrize("algorithm", RUNS)
def test_every_algorithm_learns_what_it_learns_on_a_cpu(project, algorithm):
    tiny.classifier(project / "judge", tiny.tokenizer(), num_labels=1)
    tiny.language_model(project / "teacher", "llama")
    config, *own = RUNS[algorithm]
    expected = ray_rlhf.train(config, [*INLINE, *own, "output_dir=cpu"])
    with simulated_cuda() as device:
        run = ray_rlhf.train(config, [*INLINE, *own])
    assert device.peak > 0 and (device.replays > 0) == (config == "tiny.yaml")
    kit.assert_same_run(run, expected, within=1e-4)


@pytest.mark.parametrize("option", ["lora.dropout=0.1", "learner.activations=compress"])
def test_random_numbers_are_drawn_on_the_device(project, option):
    with simulated_cuda():
        run = ray_rlhf.train("offline.yaml", [option])
    assert kit.json_lines(run / "metrics.jsonl")[-1]["grad_norm"] > 0


@pytest.mark.parametrize("compiles", ["auto", "true"])
def test_nothing_is_captured_or_compiled_after_the_first_step(project, capsys, compiles):
    model = tiny.language_model(project / "qwen3", "qwen3", num_hidden_layers=2)
    long = [{"prompt": "the sea " * (2 + 7 * n % 23)} for n in range(14)]
    kit.write_lines(project / "long.jsonl", long)
    own = [f"model.name={model}", "model.dtype=auto", "model.num_layers_unfrozen=-1"]
    own += ["data.train=long.jsonl", "train.steps=20", "eval.every=5"]
    own += ["train.batch_size=8", "rollout.max_new_tokens=3"]
    own += [f"rollout.compile={compiles}", f"learner.compile={compiles}"]
    counts = []

    class Counting(ray_rlhf.Callback):
        def on_step(self, *_):
            counts.append((device.captures, device.compilations))

    torch.compiler.reset()
    with simulated_cuda() as device:
        run = ray_rlhf.train("tiny.yaml", [*INLINE, *own], callbacks=[Counting()])
        assert flash._passes.cache_info().currsize == 1
    assert counts == [(device.captures, device.compilations)] * 20
    assert device.captures and bool(device.compilations) == (compiles == "true")
    assert sum("eval/reward" in line for line in kit.json_lines(run / "metrics.jsonl")) == 5
    assert "only speed" not in capsys.readouterr().out


def test_with_staleness_graphs_are_captured_before_the_samplers_thread_starts(project, monkeypatch):
    """A capture's check forbids reads from the device in every thread, the learner's too."""

    def capturing(graph, real=cuda._Graph.capturing):
        threads.add(threading.current_thread())
        return real(graph)

    own, threads = [*INLINE, "train.steps=4", "rollout.max_staleness=1"], set()
    expected = ray_rlhf.train("tiny.yaml", [*own, "output_dir=cpu"])
    monkeypatch.setattr(cuda._Graph, "capturing", capturing)
    with simulated_cuda() as device:
        run = ray_rlhf.train("tiny.yaml", [*own, "rollout.workers=1"])
    assert device.replays and threads == {threading.main_thread()}
    kit.assert_same_run(run, expected, within=1e-4)


def test_decoding_reads_the_device_at_most_once_in_eight_tokens(tmp_path):
    config = kit.settings(tiny.language_model(tmp_path, "qwen3"), "rollout.max_new_tokens=48")
    with simulated_cuda() as device:
        sampler = kit.sampler(config)
        kit.draw(sampler)  # captures and checks the graph
        weights, request = kit.weights(sampler), kit.request(sampler)
        sampler.load(weights)
        reads, captures, replays = device.reads, device.captures, device.replays
        steps = sum(finished.decode_steps for finished in sampler.generate(request))
    assert steps == device.replays - replays == 48 and device.captures == captures
    assert device.reads - reads <= steps / 8


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_flash_attention_in_bfloat16_agrees_with_the_cpu(tmp_path, architecture):
    name = tiny.language_model(tmp_path, architecture, initializer_range=0.1)
    config, prompts = kit.settings(name, "model.dtype=bfloat16"), kit.sharing_prompts(0)
    with simulated_cuda():
        samples = kit.draw(kit.sampler(config), prompts=prompts)
        learnt = kit.policy(config)(kit.tokens(samples)).logprobs.cpu()
        assert flash._passes.cache_info().currsize == 1 and not notices.take()
    expected = kit.plain_logprobs(tiny.plain(name), samples)
    kit.assert_close(kit.sampled_logprobs(samples), expected, within=0.05)
    kit.assert_close(learnt, expected, within=0.05)


def test_a_wrong_flash_kernel_is_not_used(tmp_path, monkeypatch):
    def wrong(query, key, value, *args, **options):
        return right(query, key, value.flip(0), *args, **options)

    right = cuda.flash_forward
    monkeypatch.setattr(cuda, "flash_forward", wrong)
    name = tiny.language_model(tmp_path, "llama", initializer_range=0.1)
    with simulated_cuda():
        samples = kit.draw(kit.sampler(kit.settings(name, "model.dtype=bfloat16")))
    assert ["without FlashAttention" in text for text in notices.take()] == [True]
    expected = kit.plain_logprobs(tiny.plain(name), samples)
    kit.assert_close(kit.sampled_logprobs(samples), expected, within=0.05)


def skipping_an_operation(graph, replay=cuda._Graph.replay):
    graph.operations = [
        one for one in graph.operations if one[0] is not cuda.aten.embedding.default
    ]
    replay(graph)


def failing(graph):
    raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("method", "fault", "cause"),
    [("replay", skipping_an_operation, "differs"), ("capturing", failing, "not permitted")],
)
def test_a_faulty_graph_costs_only_speed(project, monkeypatch, capsys, method, fault, cause):
    expected = ray_rlhf.train("tiny.yaml", [*INLINE, "output_dir=cpu"])
    monkeypatch.setattr(cuda._Graph, method, fault)
    with simulated_cuda():
        run = ray_rlhf.train("tiny.yaml", INLINE)
    (said,) = (line for line in capsys.readouterr().out.splitlines() if "CUDA graphs" in line)
    assert cause in said
    kit.assert_same_run(run, expected, within=1e-4)


def test_graphs_are_captured_again_once_a_compiled_block_fails_a_check(tmp_path):
    name = tiny.language_model(tmp_path, "qwen3", num_hidden_layers=2)
    with simulated_cuda() as device:
        sampler = kit.sampler(kit.settings(name, "rollout.compile=true"))
        before, captures = kit.draw(sampler), device.captures
        sampler._engine.runner.compiler.failed = True
        after = kit.draw(sampler)
    assert device.captures == 2 * captures > 0
    assert kit.response_ids(after) == kit.response_ids(before)


def test_a_model_that_reads_the_device_is_not_captured(gpt2):
    with simulated_cuda() as device:
        policy = kit.policy(kit.settings(gpt2), learning=False)
        policy.branch[0].register_forward_hook(lambda *given: given[2].sum().item() and None)
        samples = kit.draw(kit.sampler(kit.settings(gpt2), policy))
    assert not device.captures and "without CUDA graphs" in notices.take()[0]
    kit.assert_close(kit.sampled_logprobs(samples), kit.plain_logprobs(tiny.plain(gpt2), samples))


def test_a_sampler_that_runs_out_of_memory_goes_on_with_fewer_rows(gpt2):
    config, prompts = kit.settings(gpt2), kit.PROMPT_IDS * 8
    expected = kit.draw(kit.sampler(config), prompts=prompts)
    with simulated_cuda() as device:
        sampler = kit.sampler(config)
        device.capacity = device.held + 2**17
        samples = kit.draw(sampler, prompts=prompts)
        assert f"rollout.chunk_size={sampler.engine_spec.rows} " in notices.take()[-1]
        assert sampler.engine_spec.rows < 40
        sampler.release()
        device.capacity = device.held + 2**12
        with pytest.raises(ray_rlhf.RunError, match=r"one row at a time.*rollout\.max_new_tokens"):
            kit.draw(sampler)
    assert kit.response_ids(samples) == kit.response_ids(expected)


def test_a_learner_that_runs_out_of_memory_goes_on_with_less(project, capsys):
    rows = [{"prompt": f"{n} the film", "response": " good" * 100} for n in range(32)]
    kit.write_lines(project / "rows.jsonl", rows)
    own = ["train.batch_size=32", "train.steps=2", "train.learning_rate=1e-3", "data.eval=null"]
    least = ["learner.micro_batch_tokens=512", "learner.activations=recompute"]
    with simulated_cuda() as device:
        expected = ray_rlhf.train("offline.yaml", [*own, *least, "output_dir=least"])
    with simulated_cuda(gib=1.05 * device.peak / 2**30):
        run = ray_rlhf.train("offline.yaml", own)
    printed = capsys.readouterr().out
    assert "ran out of GPU memory, and goes back to step 0 with learner.micro_batch" in printed
    kit.assert_same_run(run, expected, within=1e-5)

    with (
        simulated_cuda(gib=0.7 * device.peak / 2**30),
        pytest.raises(ray_rlhf.RunError, match=r"recompute.*model\.quantization=nf4"),
    ):
        ray_rlhf.train("offline.yaml", [*own, "output_dir=small", "learner.micro_batch_tokens=512"])


def test_weights_that_do_not_fit_get_a_message(project):
    with (
        simulated_cuda(gib=1e-5),
        pytest.raises(ray_rlhf.RunError, match="no room for the weights"),
    ):
        ray_rlhf.train("offline.yaml")
