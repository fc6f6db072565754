import shutil
from pathlib import Path

import pytest


@pytest.fixture
def project(project):
    """With the user's tools and environments, and a chat template that shows tools."""
    here = Path(__file__).parent
    for file in here / "user_code.py", here / "mcp_server.py", here / "agents.py":
        shutil.copy(file, project)
    shutil.copy(here.parents[1] / "configs/envs/tools.jinja", project)
    return project
