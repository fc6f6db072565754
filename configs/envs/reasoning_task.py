"""Any task of reasoning-gym as an environment of one turn. Each row's seed makes its problem."""

import re

import reasoning_gym


class ReasoningTask:
    """The answer is the last match of `answer_pattern` in the reply: by default, its last line."""

    def __init__(self, task: str, answer_pattern: str = ".+", **options):
        self.task, self.answer_pattern, self.options = task, answer_pattern, options

    def reset(self, seed: int) -> str:
        self.problems = reasoning_gym.create_dataset(self.task, size=1, seed=seed, **self.options)
        self.entry = self.problems[0]
        return self.entry["question"]

    def step(self, text: str) -> tuple[None, float, bool]:
        answer = ["", *re.findall(self.answer_pattern, text)][-1].strip()
        return None, self.problems.score_answer(answer, self.entry), True
