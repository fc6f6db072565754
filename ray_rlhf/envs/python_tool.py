"""The `python` tool: it runs the model's code in the sandbox."""

from ray_rlhf.config.sandbox import SandboxSettings
from ray_rlhf.envs.sandbox.runner import Sandbox


class PythonTool:
    def __init__(self, settings: SandboxSettings) -> None:
        self.sandbox = Sandbox(settings)

    def python(self, code: str) -> str:
        """Run a Python program, and return what it prints. Nothing is kept between calls.

        Args:
            code: The program.
        """
        outcome = self.sandbox.run(code)
        text = (outcome.stdout + outcome.stderr).rstrip()
        if outcome.ending not in ("finished", "failed"):
            return f"{text}\n(the program was ended: {outcome.ending})".lstrip()
        return text or f"(the program {outcome.ending}, and printed nothing)"
