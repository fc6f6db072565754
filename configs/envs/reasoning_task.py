"""Any task of reasoning-gym as an environment of one turn. Each row's seed makes its problem."""

import reasoning_gym


class ReasoningTask:
    def __init__(self, task: str, **options):
        self.task, self.options = task, options

    def reset(self, seed: int) -> str:
        self.problems = reasoning_gym.create_dataset(self.task, size=1, seed=seed, **self.options)
        self.entry = self.problems[0]
        return self.entry["question"]

    def step(self, text: str) -> tuple[None, float, bool]:
        return None, self.problems.score_answer(text.strip(), self.entry), True
