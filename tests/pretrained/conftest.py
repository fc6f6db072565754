import os
import subprocess
import sys
from functools import cache

import pytest

from tests.pretrained import download


@pytest.fixture(scope="session")
def pretrained():
    """Gives the folder of a model on the hub. Only a hub that cannot be reached skips a test."""
    environment = os.environ | {"HF_HUB_OFFLINE": os.environ["USERS_HF_HUB_OFFLINE"]}

    @cache
    def fetch(name):
        command = [sys.executable, download.__file__, name]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def folder(name):
        result = fetch(name)
        if result.returncode == download.NO_HUB:
            environment["HF_HUB_OFFLINE"] = "1"  # or each model would wait for its own retries
            pytest.skip(f"no hub can be reached for {name} ({result.stdout.strip()})")
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return folder
