"""What the tests of the `code` reward share."""

import shutil
import subprocess

import pytest

from ray_rlhf.rewards.base import Batch
from ray_rlhf.rewards.code import Code
from tests import kit

PLAIN = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
needs_bubblewrap = pytest.mark.skipif(
    not shutil.which("bwrap") or subprocess.run(PLAIN).returncode != 0,
    reason="needs bubblewrap and namespaces",
)
RIGHT, HALF = "def double(x):\n    return 2 * x\n", "def double(x):\n    return x * x\n"
ASSERTS = ["assert double(2) == 4", "assert double(3) == 6"]


def scores(*responses, prompt="", seconds=60, isolated=True, **columns):
    reward = {"type": "code", "isolated": isolated}
    config = kit.settings(rewards=[reward], sandbox={"seconds": seconds})
    samples = [kit.sample(prompt=prompt, text=text, **columns) for text in responses]
    return Code(config.rewards[0], config)(Batch(samples, 1))
