"""ray job submit --working-dir . -- python jobs/train.py CONFIG [key=value ...]"""

import sys
from pathlib import Path

# A job's working directory carries the package, so the cluster needs only its dependencies.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from ray_rlhf.cli import run_as_program

run_as_program("train")
