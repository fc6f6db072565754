import json
import math
import random
import re
from concurrent.futures import ThreadPoolExecutor

import math_verify
import pytest

import ray_rlhf
from ray_rlhf.rewards import maths
from ray_rlhf.rewards.scorer import Scorer
from tests import kit


def outcome(response, gold, **options):
    scorer = Scorer(kit.settings(rewards=[{"type": "math", **options}]))
    scores = scorer.score([kit.sample(text=response, answer=gold)], 1, False)
    counted = {"right": scores.total} | scores.measures
    (name,) = [name for name, values in counted.items() if values == [1]] or [None]
    return name and name.removeprefix("math/")


@pytest.mark.parametrize(
    ("response", "gold", "expected"),
    [
        ("#### 1,234\n" + "Question: 5 and 6 make 11. " * 15, "1234", "right"),
        ("#### 1234\nQuestion: next\n#### 7", "So 2 + 2\n#### 1,234", "right"),
        ("#### 1. Add the eggs\n3 + 4\n#### 7", 7, "right"),
        ("so \\boxed{\\frac{1}{2}} of 8", "0.5", "right"),
        ("The answer is **$18.00**, after 3 days", "18", "right"),
        ("That leaves 10-3", "7", "right"),
        ("#### -3", "3", "wrong"),
        ("#### 12", "1234", "wrong"),
        ("#### 1/0", "1", "wrong"),
        ("#### " + "9" * 5000, "1", "no_answer"),
        ("I cannot say.", "1234", "no_answer"),
        ("", "0", "no_answer"),
        ("#### 0", 0, "right"),
        ("#### 4", None, None),
        (r"\boxed{1\frac{1}{2}}", 5.5, "wrong"),
        (r"The answer is $\frac{3}{4}$", 4, "wrong"),
        (r"Answer: 2\sqrt{3}", 2, "wrong"),
        (r"Answer: 2\sqrt{3}.", r"\sqrt{12}", "right"),
        (r"\boxed{5\text{ million}}", 5, "wrong"),
        (r"\boxed{5\text{ million}}", 5_000_000, "right"),
        (r"\boxed{\frac12}", "1/2", "right"),
        (r"\boxed{90^\circ}", "90", "right"),
        (r"\boxed{\dfrac{\pi}{2}}", r"\pi/2", "right"),
        (r"\boxed{\left(3,4\right)}", "(3,4)", "right"),
        ("it is \u22125", "-5", "right"),
        ("#### 1. Add the eggs\n\\boxed{14}", 14, "right"),
        ("#### 1. Add the eggs\n\\boxed{14}", 1, "wrong"),
        (r"<think>\boxed{3}</think> It is 4", 3, "wrong"),
        (r"\boxed{3}</think> It is 4", 4, "right"),
        (r"<think>\boxed{3}", 3, "no_answer"),
        (r"\boxed{2}", ["1", "2"], "right"),
        (r"\boxed{2}", "['2']", "right"),
        (r"\boxed{0.00001}", 0.00001, "right"),
        (r"\boxed{1200}", "1.2E+03", "right"),
        (r"\boxed{5}", r"Adding them, we get $\boxed{5}$ in all 3 cases", "right"),
        ("1", math.nan, None),
        ("#### 5 million", 5, "wrong"),
        ("#### 5 million dollars", 5_000_000, "right"),
        ("#### 5 m", 5, "right"),
        ("#### 2 x + 1", 2, "wrong"),
        ("#### 2 x + 1", "1+2x", "right"),
        (r"#### \frac{1}{2}", 0.5, "right"),
        (r"#### Result: \boxed{4}", 4, "right"),
        ("9 eggs twice. <answer>18</answer>", 18, "right"),
        ("9 eggs twice. <answer>18</answer>", 9, "wrong"),
        (r"<answer>\frac{1}{2}</answer> of 3", 0.5, "right"),
        ("<answer>\nOf 9, she makes $18.\n</answer>", 18, "right"),
        ("<answer>9 x 2 = 18</answer>", 9, "wrong"),
        ("<answer>9 eggs * 2 = 18</answer>", 9, "wrong"),
        ("<answer>9 eggs * 2 = 18</answer>", 18, "right"),
        ("<answer>18 or 19 or 20</answer>", 18, "wrong"),
        ("<answer>Total: 18</answer> of 20", 18, "right"),
        ("<answer>**18**</answer>", 18, "right"),
        ("<answer>#### 18</answer>", 18, "right"),
        (r"Use <answer>...</answer>. So \boxed{18}", 18, "right"),
        ("#### 18\n\nQuestion: x? <answer>5</answer>", 18, "right"),
        ("#### 18 dollars\n\nQuestion: x? \\boxed{5}", 18, "right"),
        ("In <answer></answer> tags: <answer> 18 eggs </answer>", 18, "right"),
    ],
)
def test_answers(response, gold, expected):
    assert outcome(response, gold) == expected


@pytest.mark.parametrize("ending", [r"\boxed{14}", "The answer is 14.", "#### 14"])
@pytest.mark.parametrize(
    "heading",
    [
        "##### 1",
        "#### (a) Count the eggs",
        "#### ✅ Final Answer",
        "#### I. Setup",
        r"#### 1. \(x\)-intercepts",
        "#### **1. A first count**",
    ],
)
def test_a_heading_is_no_answer(heading, ending):
    assert outcome(f"{heading}\nWe add them.\n{ending}", 14) == "right"


def test_strict_takes_only_a_marked_answer():
    assert outcome("I get 4", "4") == "right"
    assert outcome("I get 4", "4", strict=True) == "no_answer"


@pytest.mark.parametrize("seed", range(4))
def test_any_number_however_it_is_written(seed):
    rng = random.Random(seed)
    number = rng.randint(-(10**7), 10**7)
    for digits in (f"{number}", f"{number:,}", f"{number:,.2f}"):
        for frame in ("#### {}", "#### {}.", "\\boxed{{{}}}", "the answer is {} eggs", "so {}."):
            response = f"First {rng.randint(0, 99)} apples.\n{frame.format(digits)}"
            assert outcome(response, f"#### {number}") == "right"
            assert outcome(response, f"#### {number + 1}") == "wrong"


@pytest.mark.parametrize("seed", range(4))
def test_it_agrees_with_math_verify_where_there_is_no_reasoning(seed):
    rng = random.Random(seed)
    answers = ["2", "0.5", r"\frac{1}{2}", r"\sqrt{4}", "x+1", "1+x", "[0,1)", "-2", r"50\%"]
    for frame in (r"\boxed{{{}}}", "The final answer is ${}$.", "Of 3 and 4, we get ${}$"):
        response, gold = frame.format(rng.choice(answers)), rng.choice(answers)
        expected = math_verify.verify(math_verify.parse(f"${gold}$"), math_verify.parse(response))
        assert (outcome(response, gold) == "right") == expected


def test_outside_the_main_thread_a_runaway_answer_is_wrong(monkeypatch):
    outcome(r"\boxed{2^2}", "4")  # the first call is slow
    monkeypatch.setattr(maths, "_SECONDS", 1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(outcome, r"\boxed{\frac{8}{2}}", "4").result() == "right"
        monkeypatch.setattr(math_verify, "verify", lambda *_, **__: all(n for n in range(1, 2**60)))
        assert pool.submit(outcome, "#### 4", "4").result() == "wrong"


PROSE = {"prompt": "b", "response": "5", "answer": "We add 2 and 3 to get 5"}
MATH = "rewards=[{type: math}]"


def test_one_prose_gold_answer_among_many_is_left_out_and_counted(project):
    rows = [{"prompt": f"{n}?", "response": "4", "answer": "4"} for n in range(999)]
    kit.write_lines(project / "prompts.jsonl", [*rows[:1], PROSE, *rows[1:]])
    shown = kit.command("data", "tiny.yaml", MATH, "--json")
    assert [json.loads(line)["text"] for line in shown.stdout.splitlines()] == [
        row["prompt"] for row in rows
    ]
    assert re.search("1 dropped, as the gold 'answer' looks like a whole.*line 2", shown.stderr)


def test_score_gives_a_prose_gold_answer_no_score(project):
    kit.write_lines(project / "prompts.jsonl", [PROSE | {"answer": "5"}, PROSE])
    shown = kit.command("score", "tiny.yaml", MATH, "--json")
    assert [json.loads(line)["reward"] for line in shown.stdout.splitlines()] == [1, None]
    assert "1 dropped, as the gold 'answer'" in shown.stderr


def test_whole_solutions_as_all_the_gold_are_refused_before_training(project):
    with pytest.raises(ray_rlhf.InputError, match=r"the gold 'answer' looks like a whole.*row 1"):
        ray_rlhf.train("tiny.yaml", [MATH], data=[PROSE])
    assert not (project / "runs").exists()


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("6*3 = 18, and then we still have to", 0),
        ("The answer is unclear. 6*3 = 18, and then", 0),
        ("The answer is 18. Let me check 5 more", 1),
        ("Answer:\n$$\n18\n$$\nTo see 4", 1),
        ("#### 18\nQuestion: 3 and", 1),
        ("so \\boxed{18}. Wait, 7", 1),
    ],
)
def test_a_response_that_was_cut_off_earns_only_by_a_marked_answer(response, expected):
    scorer = Scorer(kit.settings(rewards=[{"type": "math"}]))
    sample = kit.sample(text=response, answer=18, ended=False)
    assert scorer.score([sample], 1, False).total == [expected]
