"""Agents that own their loop, in the real endpoint, sampler, learner and commands."""

import json
import random
import sys
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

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
from ray_rlhf.rollout.agent_sequences import AgentSequences
from ray_rlhf.rollout.engine import SamplingEngine
from ray_rlhf.rollout.rows import Row, StopCriteria
from ray_rlhf.rollout.uniforms import Uniforms
from ray_rlhf.serving.calls import ModelCall
from ray_rlhf.serving.codec import CallCodec
from ray_rlhf.text.detokenizer import Detokenizer
from tests import kit, tiny
from tests.cuda import simulated_cuda
from tests.rollout.stand_in import serving

INLINE = ["cluster.inline=true", "model.chat_template=tools.jinja", "data.eval=null"]
COMPACTING = "env.agent=agents.py:compacting"


def episodes(name, *overrides, prompts=kit.PROMPTS[:2], group=2):
    """The config and one batch of samples."""
    config = kit.settings(name, INLINE[0], "model.num_layers_unfrozen=1", *overrides)
    policy = kit.policy(config, learning=False)
    encode = PromptEncoder(config, encoder_of(policy.base, config))
    draw = Draw([encode(Item("", text), RowCounts()) for text in prompts], group, 0, 1, (0,), 1.0)
    with closing(InlineWorkers.of_model(config, policy)) as workers:
        return config, Rollouts(config, workers).sample(draw).samples


@pytest.fixture
def chat_model(project):
    def build(architecture="gpt2"):
        edit = partial(tiny.eager_to_end, push=4.0) if architecture == "gpt2" else None
        name = tiny.language_model(project / architecture, architecture, edit)
        tiny.tokenizer(chat_template=tiny.CHAT).save_pretrained(name)
        return name

    return build


def plain_logprobs(model, samples):
    """Of the policy's tokens, from one plain forward pass over each sequence."""
    found = []
    for sequence in (sequence for sample in samples for sequence in sample.sequences):
        ids, mask = torch.tensor(sequence.ids), torch.tensor(sequence.mask).bool()
        logprobs = model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1)
        found.append(logprobs.gather(1, ids[1:, None])[mask[1:], 0])
    return torch.cat(found)


@pytest.mark.parametrize(
    ("architecture", "device"),
    [("gpt2", nullcontext), ("bloom", nullcontext), ("gpt2", simulated_cuda)],
)
def test_a_compacted_history_is_trained_as_it_was_seen(chat_model, architecture, device):
    name, tokenizer = chat_model(architecture), tiny.tokenizer()
    with device():
        config, samples = episodes(name, COMPACTING, "learner.micro_batch_tokens=60")
    expected = plain_logprobs(tiny.plain(name), samples)
    kit.assert_close(kit.sampled_logprobs(samples), expected)
    for sample in samples:
        first, second = sample.sequences
        assert [len(first.spans), len(second.spans)] == [2, 2]
        summary = sample.response.episode.sequences[1].messages[0]["content"]
        assert second.prompt == tuple(tokenizer.encode(f"<start>[user]{summary}<end>[assistant]"))
        (_, end), (start, _) = first.spans
        assert tokenizer.decode(first.ids[end - 1 : start]).endswith(
            "<end>[user]go on<end>[assistant]"
        )
    learner = kit.learner(config)
    with closing(learner.engine):
        padded = learner.runner.compute_logprobs(samples).logprobs
    pairs = zip(padded, samples, strict=True)
    kit.assert_close(torch.cat([row[: sample.response.length] for row, sample in pairs]), expected)


@pytest.mark.parametrize("aggregation", ["token", "sequence"])
def test_each_token_is_in_the_loss_once_with_its_episodes_advantage(chat_model, aggregation):
    grpo = ["algorithm={name: grpo, kl_coef: 0, scale_advantages: false}"]
    grpo += [f"algorithm.aggregation={aggregation}", "rollout.samples_per_prompt=2"]
    grpo += ["learner.micro_batch_tokens=60", "train.max_grad_norm=0"]
    config, samples = episodes(chat_model(), COMPACTING, *grpo)
    scores, advantages = [0.0, 2.0, 5.0, 1.0], [-1, 1, 2, -2]
    policy, loss = kit.policy(config), 0
    tokens = sum(sample.response.length for sample in samples)
    for sample, advantage in zip(kit.uncached(samples), advantages, strict=True):
        divisor = tokens if aggregation == "token" else 4 * sample.response.length
        loss = loss - advantage * policy(sample.sequences).logprobs.sum() / divisor
    gradients = torch.autograd.grad(loss, list(policy.trainable["policy"].values()))
    learner = kit.learner(config)
    with closing(learner.engine):
        norm = learner.learn(samples, scores)["grad_norm"]
    assert norm == pytest.approx(torch.cat([g.flatten() for g in gradients]).norm().item(), 1e-4)


def test_an_agent_gets_the_samples_of_the_same_loop_as_an_environment(chat_model):
    name = chat_model()
    _, own = episodes(name, "env.path=user_code.py:Vowels")
    _, played = episodes(name, "env.agent=agents.py:like_vowels")
    for expected, sample in zip(own, played, strict=True):
        assert [(s.ids, s.spans) for s in sample.sequences] == [
            (expected.tokens.ids, expected.tokens.spans)
        ]
        assert sample.response.episode.reward == expected.response.episode.reward
        assert sample.response.trunk


def test_parallel_calls_share_a_cache_that_holds_one_of_them(chat_model):
    small = ["env.max_tokens=128", "rollout.kv_cache_tokens=128"]
    name = chat_model()
    _, samples = episodes(name, "env.agent=agents.py:parallel", *small)
    assert [len(sample.sequences) for sample in samples] == [3] * 4
    assert all(sample.response.text.startswith("<i>") for sample in samples)
    kit.assert_close(kit.sampled_logprobs(samples), plain_logprobs(tiny.plain(name), samples))


def test_a_call_that_is_given_up_frees_its_row_and_is_not_trained(chat_model, monkeypatch):
    step, remove = SamplingEngine.step, SamplingEngine.remove

    def held_back(engine):
        is_second = any(row.turn_start and row.room for row in engine.scheduler.sequences)
        return [] if is_second and not Path("freed").exists() else step(engine)

    def removing(engine, row):
        remove(engine, row)
        if not engine.scheduler.sequences:
            Path("freed").touch()

    monkeypatch.setattr(SamplingEngine, "step", held_back)
    monkeypatch.setattr(SamplingEngine, "remove", removing)
    name = chat_model()
    _, samples = episodes(name, "env.agent=agents.py:impatient", prompts=["what"], group=1)
    (sequence,) = samples[0].sequences
    assert len(sequence.spans) == 2 and samples[0].response.turn_lengths[1] <= 2
    kit.assert_close(kit.sampled_logprobs(samples), plain_logprobs(tiny.plain(name), samples))


def scripted_sequences():
    """The test writes each turn's tokens itself."""
    tokenizer = tiny.chat_tokenizer()
    config = kit.settings("none", "env.agent=agents.py:compacting")
    criteria = StopCriteria([tiny.END], Detokenizer(tokenizer))
    codec = CallCodec(kit.episode_codec(config, tokenizer, [tiny.END]), config.data)

    def new_row(prompt, images, number):
        return Row(0, prompt, prompt, Uniforms(number), False, 0, multi_turn=True)

    return AgentSequences(codec, criteria, new_row, 40, 10_000), criteria, tokenizer


@pytest.mark.parametrize(
    ("written", "options", "change", "count"),
    [
        (" so ", {}, {"content": "so"}, 1),
        ("so", {}, {"content": "no"}, 2),
        ("so!", {"stop": ("!",)}, {}, 2),
        ("so", {"stop": ("!",)}, {}, 1),
        ("<think>hm</think>so", {}, {}, 1),
        ("<think>hm</think>so", {}, {"reasoning_content": ""}, 2),
        ("so", {"arguments": {"enable_thinking": False}}, {}, 2),
    ],
)
def test_a_sequence_goes_on_only_if_the_agent_sends_back_what_was_sampled(
    written, options, change, count
):
    (sequences, criteria, tokenizer), messages = scripted_sequences(), []
    for given in (options, {}):
        messages = [*messages, {"role": "user", "content": "what"}]
        turn = sequences.begin(ModelCall("", messages, **given))
        for token in [*tokenizer.encode(written, add_special_tokens=False), tiny.END]:
            if turn.row.room:
                criteria.append(turn.row, token, 0.0)
        messages = [*messages, sequences.end(turn).message | change]
    assert len(sequences.records()) == count


@pytest.mark.parametrize("seed", range(20))
def test_in_any_tree_of_calls_each_reply_is_trained_once_in_its_own_context(seed):
    rng, (sequences, criteria, tokenizer) = random.Random(seed), scripted_sequences()
    histories, open_turns, answered = [([], [])], [], []
    for number in range(40):
        if rng.random() < 0.5 or not open_turns:
            messages, ids = rng.choice(histories[-3:] if rng.random() < 0.8 else histories)
            if messages and rng.random() < 0.2:  # the agent rewrites its history
                messages, ids = [{"role": "user", "content": f"summary {number}"}], []
            messages = [*messages, {"role": "user", "content": f"ask {number}"}]
            turn = sequences.begin(ModelCall("", messages, max_tokens=4))
            context = turn.row.prompt + turn.row.ids
            assert context[: len(ids)] == ids
            assert tokenizer.decode(context).endswith(f"[user]ask {number}<end>[assistant]")
            open_turns.append((turn, context))
            continue
        turn, context = open_turns.pop(rng.randrange(len(open_turns)))
        # One letter to a token, which is not how the tokenizer would cut this text.
        written = tokenizer.convert_tokens_to_ids(rng.choices("theand", k=3))
        for token in [*written, rng.choice([tiny.END, written[0]])]:
            criteria.append(turn.row, token, -number)
        if rng.random() < 0.2:
            sequences.drop(turn)
            continue
        reply, whole = sequences.end(turn).message, turn.row.prompt + turn.row.ids
        answered.append((whole, len(context), [-number] * 4))
        histories.append(([*turn.call.prompt, reply], whole))
    for turn, _ in open_turns:
        sequences.drop(turn)
    trained = [
        (record.tokens.ids[:end], start, record.logprobs[4 * n : 4 * n + 4])
        for record in sequences.records()
        for n, (start, end) in enumerate(record.tokens.spans)
    ]
    assert sorted(trained) == sorted(answered)


def test_an_agent_that_fails_spoils_only_its_own_episode(project):
    faults = ["hang", "exit", "raise", "silent", "stubborn", "result", "endless", "overlong"]
    rows = [{"prompt": "what", "fault": fault} for fault in faults + ["none"] * 4]
    given = [*INLINE, "env={agent: 'agents.py:faulty', timeout: 8, max_turns: 2}", "rewards=[]"]
    children = set(psutil.Process().children())
    with ray_rlhf.Trainer("tiny.yaml", given) as trainer:
        samples = trainer.sample(rows, n=1)
        scores = dict(zip(faults, trainer.score(samples), strict=False))
        causes = {fault: sample.failure for fault, sample in zip(faults, samples, strict=False)}
        assert [sample.failure for sample in samples[-4:]] == [None] * 4
    assert causes == {
        "hang": "the agent gave no answer within 8 s (env.timeout)",
        "exit": "the agent ended its process",
        "raise": "the agent raised",
        "silent": "the agent never called the model",
        "stubborn": "the agent gave no answer within 8 s (env.timeout)",
        "result": "the agent raised",
        "endless": "the agent raised when it reached env.max_turns or env.max_tokens",
        "overlong": None,
    }
    assert scores == dict.fromkeys(faults, 0) | {"silent": None, "overlong": 1}
    assert set(psutil.Process().children()) <= children


def test_an_episodes_key_stops_working_when_it_ends(chat_model):
    _, samples = episodes(chat_model(), "env={agent: 'agents.py:with_old_key', workers: 1}")
    assert [sample.response.episode.reward for sample in samples] == [1] * 4


@pytest.mark.parametrize("algorithm", ["ppo", "rloo", "distill"])
def test_each_online_method_trains_an_agent(project, gpt2, algorithm):
    given = [f"algorithm.name={algorithm}", "train.steps=1", "train.batch_size=4", "rewards=[]"]
    given += [f"algorithm.teacher={gpt2}"] if algorithm == "distill" else []
    run = ray_rlhf.train("tiny.yaml", [INLINE[0], INLINE[2], COMPACTING, *given])
    (line,) = kit.json_lines(run / "metrics.jsonl")
    assert line["policy/logprob_gap"] < 1e-4 and line["grad_norm"] > 0
    assert (line["episode/turns"], line["episode/sequences"]) == (4, 2)
    assert line["reward/mean"] == line["reward/env"]


def test_an_async_agent_on_the_responses_api_trains_through_vllm(project, gpt2):
    given = ["env.agent=agents.py:responding", "train.steps=1", "train.batch_size=4"]
    with serving(gpt2) as server:
        run = ray_rlhf.train("tiny.yaml", [INLINE[0], INLINE[2], *server.joined, *given])
    (line,) = kit.json_lines(run / "metrics.jsonl")
    assert line["policy/logprob_gap"] < 1e-5 and line["episode/failed"] == 0
    assert (line["episode/turns"], line["episode/sequences"]) == (2, 1)


@pytest.mark.parametrize("printed", ["reward", "answer"])
def test_a_command_prints_its_reward_or_its_answer(chat_model, monkeypatch, printed):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:9")
    command = json.dumps([sys.executable, "agents.py", printed])
    _, (sample,) = episodes(chat_model(), f"env.agent.command={command}", prompts=["a"], group=1)
    episode = sample.response.episode
    count = 100 + sum(map(episode.messages[0]["content"].count, "aeiou"))
    expected = (count, None) if printed == "reward" else (None, str(count))
    assert (episode.reward, episode.answer) == expected


def test_an_agent_is_not_shown_a_conversations_answer(project):
    asked = [{"role": "user", "content": "what"}]
    row = {"messages": [*asked, {"role": "assistant", "content": "the sea"}]}
    given = [*INLINE, "env.agent=agents.py:relaying", "rewards=[]", "train.batch_size=4"]
    with ray_rlhf.Trainer("tiny.yaml", given) as trainer:
        (sample,) = trainer.sample([row], n=1)
    assert sample.sequences[0].messages[:-1] == asked


def test_text_that_nothing_scores_ends_the_run(project):
    given = [*INLINE, "env.agent=agents.py:relaying", "rewards=[]", "train.batch_size=4"]
    with pytest.raises(ray_rlhf.RewardError, match="An agent's reward is a number"):
        ray_rlhf.train("tiny.yaml", [*given, "train.steps=1"])


def test_an_agent_gets_a_bare_prompt_and_the_users_own_key(chat_model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-of-the-user")
    env = "env={agent: 'agents.py:telling', args: {key: '${env:OPENAI_API_KEY}'}}"
    _, (sample,) = episodes(chat_model(), env, prompts=["what"], group=1)
    assert sample.response.text == key[::-1]
    assert tiny.tokenizer().decode(sample.prompt.ids).count("what ${env:OPENAI_API_KEY}") == 1


def test_each_client_that_the_agents_modules_build_has_the_episodes_key(chat_model, monkeypatch):
    client = "import openai\nclient = openai.OpenAI(max_retries=0)\n"
    files = {"helpers/first.py": client, "vendored/second.py": client}
    files["site-packages/shop/__init__.py"] = client
    files["site-packages/shop/agent.py"] = """
import sys
sys.path.append("vendored")
import second, shop
from helpers import first

def solve(messages):
    for module in first, second, shop:
        module.client.chat.completions.create(model="any", messages=messages)
    return 1
"""
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(Path("site-packages").absolute())
    _, (sample,) = episodes(chat_model(), "env.agent=shop.agent:solve", prompts=["a"], group=1)
    assert (sample.response.episode.reward, len(sample.sequences)) == (1, 3)


def test_returned_text_is_scored_and_each_command_shows_the_sequences(project):
    given = [INLINE[0], "env.agent=agents.py:parallel", "train.steps=1", "train.batch_size=4"]
    run = ray_rlhf.train("tiny.yaml", given)
    logged = kit.json_lines(run / "samples.jsonl")[0]
    assert logged["rewards"] == {"vowels": sum(map(logged["response"].count, "aeiou"))}
    assert logged["response"].startswith("<i>") and len(logged["sequences"]) == 3
    assert json.loads(kit.command("eval", run, "--json").stdout)["eval/episode/sequences"] == 3
    shown = kit.command("generate", run, "what").stdout
    assert "-- sequence 3 of 3" in shown and "[returned] <i>" in shown
    report = (run / "report.html").read_text()
    assert "Sequence 3 of 3" in report and "&lt;i&gt;" in report


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.agent=missing.py:agent"], "missing.py does not exist"),
        (["env.agent=agents.py:compactin"], "did you mean 'compacting'"),
        ([COMPACTING, "env.args.size=3"], "env.args: compacting got an unexpected"),
        ([COMPACTING, "env.tools=user_code.py:add"], "runs its own tools"),
        (["env.agent={command: []}"], "env.agent.command"),
    ],
)
def test_a_wrong_agent_is_refused(project, overrides, message):
    with pytest.raises(ray_rlhf.InputError, match=message):
        ray_rlhf.train("tiny.yaml", [INLINE[0], *overrides])
