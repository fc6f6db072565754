"""Episodes in the real sampler, learner and commands."""

import json
import secrets
from contextlib import closing, nullcontext
from functools import partial
from itertools import groupby

import psutil
import pytest
import torch

import ray_rlhf
from ray_rlhf.cluster.inline import InlineWorkers
from ray_rlhf.data.items import Item
from ray_rlhf.data.prompts import PromptEncoder
from ray_rlhf.data.row_counts import RowCounts
from ray_rlhf.driver.rollouts import Draw, Rollouts
from ray_rlhf.planning.plan import encoder_of
from ray_rlhf.rollout.step_runner import StepRunner
from tests import kit, tiny
from tests.cuda import simulated_cuda

# Like Qwen3's, it drops the reasoning of earlier turns, and gives the last turn an empty one.
REWRITING = (
    "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}"
    "{{ '<think></think>' if loop.last }}{{ m.content.split('</think>')[-1] }}"
    "{% else %}{{ m.content }}{% endif %}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]<think></think>{% endif %}"
)
VOWELS = ["env.path=user_code.py:Vowels", "cluster.inline=true", "rewards=[]"]
FRAGILE = [*VOWELS, "env.path=user_code.py:Fragile"]


def episodes(name, *overrides, group=3, max_new_tokens=None):
    """The config and one batch of samples."""
    config = kit.settings(name, *VOWELS, "model.num_layers_unfrozen=1", *overrides)
    policy = kit.policy(config, learning=False)
    encode = PromptEncoder(config, encoder_of(policy.base, config))
    prompts = [encode(Item("", text), RowCounts()) for text in kit.PROMPTS]
    draw = Draw(prompts, group, 0, 1, (0,), 1.0, max_new_tokens=max_new_tokens)
    with closing(InlineWorkers.of_model(config, policy)) as workers:
        return config, Rollouts(config, workers).sample(draw).samples


def plain_logprobs(name, samples):
    """Of the policy's tokens, from one plain forward pass over each whole episode."""
    mask = [flag for one in samples for flag in one.tokens.mask[len(one.prompt.ids) :]]
    return kit.plain_logprobs(tiny.plain(name), samples)[torch.tensor(mask, dtype=torch.bool)]


@pytest.mark.parametrize(
    ("architecture", "device", "overrides"),
    [
        ("gpt2", nullcontext, []),
        ("gpt2", nullcontext, ["rollout.chunk_size=2", "learner.micro_batch_tokens=24"]),
        ("gpt2", nullcontext, ["env.workers=4", f"data.system_prompt={'the sea ' * 20}"]),
        ("mistral", nullcontext, ["env.args.pause=0.05"]),
        ("bloom", nullcontext, []),  # with its own KV cache
        ("gpt2", simulated_cuda, ["rollout.max_new_tokens=3"]),
    ],
)
def test_three_turns_equal_plain_transformers(project, architecture, device, overrides):
    edit = partial(tiny.eager_to_end, push=4.0) if "gpt" in architecture else None
    name = tiny.language_model(project / "model", architecture, edit)
    (project / "rewriting.jinja").write_text(REWRITING.replace("\n", "{{ '\n' }}"))
    with device():
        config, samples = episodes(name, "model.chat_template=rewriting.jinja", *overrides)
    expected, decode, closed = plain_logprobs(name, samples), tiny.tokenizer().decode, set()
    kit.assert_close(kit.sampled_logprobs(samples), expected)
    learner = kit.policy(config)
    assert all(one.response.trunk for one in samples) == (architecture != "bloom")
    for given in (samples, kit.uncached(samples)):
        kit.assert_close(learner(kit.tokens(given)).logprobs, expected)
    for one in samples:
        pairs = list(zip(one.tokens.mask, one.tokens.ids, strict=True))
        parts = [[token for _, token in part] for _, part in groupby(pairs, lambda p: p[0])]
        assert len(parts) == 6 and decode(parts[0]).endswith(
            f"[user]{one.prompt.content}<end>\n[assistant]<think></think>"
        )
        for turn, message in zip((1, 3), one.response.episode.messages[1::2], strict=False):
            closed.add(ended := parts[turn][-1] == tiny.END)
            text = f"\n[user]{message['content']}<end>\n[assistant]<think></think>"
            assert parts[turn + 1] == tiny.tokenizer().encode("<end>" * (not ended) + text)
    assert False in closed and (True in closed or not edit)


@pytest.mark.parametrize("tokens", [2, 11])
def test_a_requests_own_limit_bounds_each_turn(project, tokens):
    name = tiny.language_model(project / "model", "gpt2", partial(tiny.eager_to_end, push=-30.0))
    _, samples = episodes(name, "model.headers={}", group=1, max_new_tokens=tokens)
    assert {end - start for one in samples for start, end in one.response.spans} == {tokens}
    assert all(len(one.response.spans) == 3 for one in samples)


def test_no_token_is_prefilled_twice(project, gpt2, monkeypatch):
    read, prefill = [], StepRunner.prefill

    def counting(runner, spans, *rest):
        read.extend(span.end - span.start for span in spans)
        return prefill(runner, spans, *rest)

    monkeypatch.setattr(StepRunner, "prefill", counting)
    monkeypatch.setattr("ray_rlhf.rollout.episodes._GATHER_PROMPTS_SECONDS", 60)  # if it is busy
    _, samples = episodes(gpt2, "model.headers={}")
    prompts = {tuple(one.prompt.ids[:-1]) for one in samples}
    observed = sum(len(one.response.ids) - one.response.length for one in samples)
    assert len(prompts) == 4 and sum(read) == sum(map(len, prompts)) + observed


def test_a_slow_call_holds_up_only_its_own_episode(project, gpt2):
    gate = ["env.path=user_code.py:Gate", "env.timeout=100", "rollout.chunk_size=1"]
    _, samples = episodes(gpt2, "model.headers={}", *gate, group=1)
    assert [len(one.response.spans) for one in samples] == [3] * 4
    assert not any(one.response.failed for one in samples)


def test_an_episode_never_outgrows_the_models_context(project):
    name = tiny.language_model(project / "model", "gpt2", n_positions=100)
    _, samples = episodes(name, "model.headers={}", "env.args.turns=8")
    assert max(len(one.tokens.ids) for one in samples) <= 100
    assert all(one.response.episode.truncated and not one.response.failed for one in samples)


def test_gae_steps_over_observations(project, gpt2):
    discounted = ["algorithm.gamma=0.9", "algorithm.lam=1", "algorithm.kl_coef=0"]
    config, samples = episodes(gpt2, "model.headers={}", *discounted, group=2)
    learner, seen = kit.learner(config), []
    advantages = learner.algorithm.advantages
    learner.algorithm.advantages = lambda given: seen.append(advantages(given)) or seen[-1]
    with closing(learner.engine):
        learner.learn(samples, [1.0] * len(samples))
    for returns, one in zip(seen[0][1], samples, strict=True):
        length = one.response.length
        assert length < len(one.response.ids)
        kit.assert_close(returns[:length], 0.9 ** torch.arange(length).flip(0))


@pytest.mark.parametrize("algorithm", ["ppo", "rloo", "distill"])
def test_each_online_method_trains_on_episodes(project, gpt2, algorithm):
    teacher = [f"algorithm.teacher={gpt2}"] * (algorithm == "distill")
    given = [f"algorithm.name={algorithm}", *teacher, "train.steps=1", "rollout.workers=0"]
    run = ray_rlhf.train("tiny.yaml", [*VOWELS, *given])
    line = kit.json_lines(run / "metrics.jsonl")[-1]
    assert line["policy/logprob_gap"] < 1e-4 and line["grad_norm"] > 0
    assert line["episode/turns"] == line["eval/episode/turns"] == 3
    assert line["reward/mean"] == line["reward/env"] and line["response/length"] <= 18


def test_an_error_in_reset_saves_the_run_and_resuming_changes_nothing(project, capsys):
    class Break:
        def on_step(self, step, metrics):
            if step == 2:
                (project / "fault").write_text("reset")

    given, children = [*FRAGILE, "data.eval=null"], set(psutil.Process().children())
    whole = ray_rlhf.train("tiny.yaml", [*given, "output_dir=whole"])
    with pytest.raises(ray_rlhf.RunError, match=r"(?s)user_code.py.*KeyError: 'no such level'"):
        ray_rlhf.train("tiny.yaml", given, callbacks=Break())
    assert "Step 2 is saved" in capsys.readouterr().out
    (project / "fault").unlink()
    kit.assert_same_run(ray_rlhf.train("tiny.yaml", given), whole, within=1e-4)
    assert "Resuming from the checkpoint of step 2" in capsys.readouterr().out
    assert set(psutil.Process().children()) <= children


def test_failed_episodes_get_the_worst_score_and_too_many_end_the_run(project, capsys):
    (project / "fault").write_text("die")
    given = [*FRAGILE[:2], FRAGILE[-1], "train.steps=1", "train.log_samples=16"]
    run = ray_rlhf.train("tiny.yaml", [*given, "env.args.word=what"])
    line = kit.json_lines(run / "metrics.jsonl")[-1]
    assert (line["episode/failed"], line["episode/errors"], line["reward/failed"]) == (
        0.25,
        0.25,
        4,
    )
    assert "rank last, as the environment's step ended its process" in capsys.readouterr().out
    for one in kit.json_lines(run / "samples.jsonl"):
        failed = one["prompt"].startswith("what")
        assert ("failure" in one) == failed and not (failed and one["reward"])
        assert one["reward"] == one["rewards"]["env"] + one["rewards"]["vowels"]
    (project / "fault").write_text("raise")
    with pytest.raises(ray_rlhf.RunError, match=r"(?s)3 of 4 episodes failed.*ValueError: no good"):
        ray_rlhf.train("tiny.yaml", [*given, "env.args.word=the", "output_dir=most"])


def test_an_environment_may_be_a_class_in_memory_and_a_stop_string_reaches_it(project):
    class Stops:
        def reset(self):
            pass

        def step(self, text):
            return "e e", float("e" in text), False

    config = ray_rlhf.load_config("tiny.yaml", ["rollout.stop=[e]", "rewards=[]", *VOWELS[1:2]])
    config.env = ray_rlhf.EnvSettings(path=Stops, max_turns=2)
    run = ray_rlhf.train(config, ["train.steps=1", "train.log_samples=16"])
    turns = [
        turn for one in kit.json_lines(run / "samples.jsonl") for turn in one["messages"][1::2]
    ]
    assert len(turns) == 32 and 0 < sum(turn["reward"] for turn in turns) < 32
    assert all(turn["reward"] == ("e" in turn["content"]) for turn in turns)


def test_a_group_that_plays_different_problems_is_warned_of(project, capsys):
    class Unseeded:
        def reset(self):
            return secrets.token_hex(4)

        def step(self, text):
            return None, len(text), True

    raw = ray_rlhf.load_config("tiny.yaml", VOWELS[1:]).model_dump()
    ray_rlhf.train(raw | {"env": {"path": Unseeded}}, ["train.steps=1"])
    assert "one group different prompts" in capsys.readouterr().out


def test_a_rows_tools_choose_among_those_of_the_run(project):
    rows = [{"prompt": "a", "tools": ["echo"]}, {"prompt": "b", "tools": None}]
    kit.write_lines(project / "prompts.jsonl", rows)
    given = ["model.chat_template=tools.jinja", "env.tools=[user_code.py:add, user_code.py:echo]"]
    lines = kit.command("data", "tiny.yaml", *given, "--json").stdout.splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    assert [('"add"' in text, '"echo"' in text) for text in texts] == [(False, True), (True, True)]


def test_an_environment_needs_no_data(project):
    given = ["data={eval_fraction: 0.004}", "train.steps=1"]
    run = ray_rlhf.train("tiny.yaml", [*VOWELS, *given])
    assert kit.json_lines(run / "samples.jsonl")[0]["prompt"].startswith(" number")


def test_a_pipeline_teaches_calls_and_each_command_shows_the_episodes(project):
    asked = {"role": "user", "content": "go Reach 3."}
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    rest = [{"role": "tool", "content": "3"}, {"role": "assistant", "content": "<b>done"}]
    kit.write_lines(project / "calls.jsonl", [{"messages": [asked, calling, *rest]}])
    for file, copy in ("go.jsonl", 1), ("go_again.jsonl", 2):
        goals = [{"prompt": "go", "goal": goal, "copy": copy} for goal in (3, 4)]
        kit.write_lines(project / file, goals)
    name = tiny.language_model(project / "model", "llama", hidden_size=64, num_hidden_layers=2)
    sft = {"algorithm": {"name": "sft"}, "lora": None, "data": {"train": "calls.jsonl"}}
    sft |= {"model": {"name": name, "chat_template": "tools.jinja"}}
    grpo = {"algorithm": {"name": "grpo"}, "model": {"name": "sft"}}
    grpo |= {"data": {"train": "go.jsonl", "eval": "go_again.jsonl"}, "eval": {"temperature": 0}}
    grpo |= {"rewards": [{"type": "function", "path": "user_code.py:reached"}]}
    settings = {
        "env": {"path": "user_code.py:Counter", "max_turns": 2},
        "rollout": {"max_new_tokens": 80},
        "cluster": {"inline": True},
        "stages": {
            "sft": sft | {"train": {"steps": 80, "learning_rate": 0.01}},
            "grpo": grpo | {"train": {"steps": 1, "batch_size": 8, "learning_rate": 1e-6}},
        },
    }
    (project / "agent.yaml").write_text(json.dumps(settings))
    run = ray_rlhf.train("agent.yaml")

    won = kit.json_lines(run / "eval_samples.jsonl")[0]
    assert won["rewards"] == {"env": 1.0, "reached": 10.0} and won["response"] == "<b>done"
    assert won["messages"][:2] == [asked, calling] and won["messages"][2]["content"] == "3"
    assert len(won["response_mask"]) == len(won["response_ids"]) > sum(won["response_mask"])
    printed = kit.command("eval", run, "--json", "--output", "episodes.jsonl").stdout
    assert json.loads(printed)["eval/reward"] == 5.5
    assert kit.json_lines(project / "episodes.jsonl")[0]["messages"] == won["messages"]
    shown = kit.command("generate", run, '{"prompt": "go", "goal": 3}').stdout
    assert '[assistant] add({"a": 1, "b": 2})\n[add] 3\n[assistant] <b>done' in shown
    assert '"name": "add"' in kit.command("data", "agent.yaml", "--stage", "grpo").stdout
    report = (run / "report.html").read_text()
    assert "add({&#34;a&#34;: 1" in report and "&lt;b&gt;done" in report and "reached 10" in report


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.tools=user_code.py:add"], "does not show the tools"),
        (["env.tools=missing.py:add"], "missing.py does not exist"),
        (["env.path=user_code.py:Vowels", "model.name=T5"], "need a causal model"),
    ],
)
def test_a_model_that_cannot_have_these_episodes_is_refused(project, t5, overrides, message):
    with pytest.raises(ray_rlhf.InputError, match=message):
        ray_rlhf.train("tiny.yaml", [one.replace("T5", t5) for one in overrides])


def test_turns_that_are_sampled_apart_keep_how_many_tokens_top_p_left(project):
    name = tiny.language_model(project / "model", "bloom")
    tiny.chat_tokenizer().save_pretrained(name)
    _, samples = episodes(name, "rollout.top_p=0.9", group=1)
    assert all(len(one.response.kept) == len(one.response.logprobs) > 0 for one in samples)
