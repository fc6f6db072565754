import asyncio
import multiprocessing
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from ray_rlhf import FunctionReward, InputError, RewardError
from ray_rlhf.driver.interrupts import Interrupts
from ray_rlhf.rewards.scorer import Scorer, check_rewards
from tests import kit

SAMPLES = [kit.sample(prompt="a", text=" bb", level=1), kit.sample(prompt="c", text=" d", level=5)]


def score(*rewards, model="none", samples=SAMPLES, evaluating=False):
    listed = [FunctionReward.of(one) if callable(one) else one for one in rewards]
    config = kit.settings(model, rewards=listed)
    check_rewards(config, samples[0].prompt.columns)
    return Scorer(config).score(samples, 1, evaluating)


def test_our_style_takes_what_it_names():
    def reward(responses, level, bonus):
        return np.array([len(text) for text in responses]) * level + bonus

    assert score(FunctionReward.of(reward, args={"bonus": 1})).total == [4, 11]


def test_a_column_keeps_its_name_if_the_function_has_the_responses_under_another(gpt2):
    given = dict(model=gpt2, samples=[kit.sample(text="ab", outputs="abc")])
    assert score(lambda responses, outputs: [len(outputs[0])], **given).total == [3]
    assert score(lambda completions, **row: [len(row["outputs"][0])], **given).total == [3]
    assert score(lambda samples, outputs: [len(outputs[0])], **given).total == [2]


def test_a_column_that_only_some_samples_have_is_none_in_the_others():
    def reward(responses, level=None):
        return level

    assert score(reward, samples=[kit.sample(), *SAMPLES]).total == [None, 1, 5]


def test_trlx_style(gpt2):
    def reward(samples, prompts, outputs, tokenizer, **metadata):
        assert (samples, prompts, outputs) == (["a bb", "c d"], ["a", "c"], [" bb", " d"])
        assert tokenizer.eos_token == "<end>"
        return [torch.tensor(float(level)) for level in metadata["level"]]

    assert score(reward, model=gpt2).total == [1, 5]


def test_trl_style_gets_messages_for_chat_data(gpt2):
    def reward(prompts, completions, completion_ids, log_metric, **kwargs):
        assert completions == [[{"role": "assistant", "content": "yes"}]]
        log_metric("turns", len(prompts[0]))
        return [len(ids) for ids in completion_ids]

    chat = kit.sample(ids=[7, 8], prompt=[{"role": "user", "content": "well?"}], text="yes")
    scores = score(reward, model=gpt2, samples=[chat])
    assert (scores.total, scores.measures) == ([2], {"function/turns": [1]})


def test_an_async_function():
    async def reward(level):
        await asyncio.sleep(0)
        return level

    assert score(reward).total == [1, 5]


def test_a_class_in_a_file_is_built_once_with_its_args(tmp_path):
    (tmp_path / "beside_counting.py").write_text("STEP = 10\n")
    (tmp_path / "counting.py").write_text(
        "from beside_counting import STEP\n"
        "class Counting:\n"
        "    def __init__(self, start): self.count = start\n"
        "    def __call__(self, responses):\n"
        "        self.count += STEP\n"
        "        return [self.count] * len(responses)\n"
    )
    reward = {"type": "function", "path": f"{tmp_path}/counting.py:Counting", "args": {"start": 1}}
    scorer = Scorer(kit.settings(rewards=[reward]))
    assert [scorer.score(SAMPLES, step, False).total[0] for step in (1, 2)] == [11, 21]


def test_weights_none_and_eval_only():
    rewards = (
        FunctionReward.of(lambda: [1, None, None], id="a", weight=2),
        FunctionReward.of(lambda: [3, 4, None], id="b", weight=-1),
        FunctionReward.of(lambda: [7, 7, 7], id="watch", eval_only=True),
    )
    training, held_out = (score(*rewards, samples=SAMPLES[:1] * 3, evaluating=e) for e in (0, 1))
    assert training.total == held_out.total == [-1, -4, None]
    assert (list(training.by_reward), held_out.by_reward["watch"]) == (["a", "b"], [7, 7, 7])


def test_a_fault_shows_the_users_traceback_and_not_ours():
    def reward(responses):
        return {}["missing"]

    with pytest.raises(RewardError) as raised:
        score(reward)
    assert re.findall(r'File "(.*)"', str(raised.value)) == [__file__]
    assert str(raised.value).endswith("KeyError: 'missing'")


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1.0], "returned 1 scores for 2 samples"),
        (1.0, "should return a score for each sample"),
        (None, "should return a score for each sample"),
        ([1.0, float("nan")], "returned nan for the response ' d'"),
        ([1.0, "2"], "returned '2'"),
    ],
)
def test_a_wrong_result_is_named(result, message):
    with pytest.raises(RewardError, match=f"the reward 'mine' {message}"):
        score(FunctionReward.of(lambda: result, id="mine"))


def sleeps():
    time.sleep(30)


def backtracks():
    re.fullmatch("(a+)+b", "a" * 60)


def sets_an_alarm():
    signal.alarm(100)
    signal.alarm(0)
    time.sleep(30)


async def waits():
    await asyncio.sleep(30)


@pytest.mark.parametrize("hang", [sleeps, backtracks, sets_an_alarm, waits])
def test_a_hang_meets_its_deadline(hang):
    with pytest.raises(RewardError, match=f"'{hang.__name__}' gave no answer within"):
        score(FunctionReward.of(hang, timeout=0.2))


def test_the_deadline_holds_off_the_main_thread():
    with ThreadPoolExecutor() as pool, pytest.raises(RewardError, match="gave no answer"):
        pool.submit(score, FunctionReward.of(sleeps, timeout=0.2)).result()


def test_a_reward_can_terminate_its_own_child():
    def reward():
        (child := multiprocessing.get_context("fork").Process(target=sleeps)).start()
        child.terminate()
        child.join()
        return [child.exitcode] * 2

    (interrupts := Interrupts()).can_save = True
    with interrupts.handling():
        assert score(reward).total == [-signal.SIGTERM] * 2


def test_an_argument_that_nothing_supplies_is_refused_beforehand():
    with pytest.raises(InputError, match=r"'solution'.*may ask for prompts.*level"):
        score(lambda responses, solution: None)
