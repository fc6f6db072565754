"""What Ray adds to a step, how long the demo takes to start, and ten times the batch."""

import argparse
import subprocess
import sys
import tempfile
import time
from statistics import median

from running import metrics, ray_rlhf

PLAIN = "demo", "data.eval=null"


def step(run, *overrides):
    """Seconds, without the first step where there are more; and the learner's GiB."""
    ray_rlhf("train", *PLAIN, f"output_dir={run}", "train.resume=false", *overrides)
    lines = metrics(run)
    return median(line["time/step"] for line in lines[1:] or lines), lines[-1]["memory/peak_gb"]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as run:
        inline, _ = step(run, "train.steps=6", "cluster.inline=true")
        on_ray, memory = step(run, "train.steps=6")
        print(f"a step: {inline:.2f} s inline, {on_ray:.2f} s on Ray ({on_ray / inline - 1:+.1%})")
        large, more = step(run, "train.steps=1", "train.batch_size=640")
        print(
            f"ten times the batch: {large / on_ray:.1f}× the time; {memory:.2f} to {more:.2f} GiB"
        )

        command = [sys.executable, "-u", "-m", "ray_rlhf", "train", "demo", f"output_dir={run}/new"]
        began = time.monotonic()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
            next(line for line in demo.stdout if "at step 0" in line)
            print(f"the demo's first step starts after {time.monotonic() - began:.0f} s")
            demo.terminate()
            demo.communicate()


if __name__ == "__main__":
    main()
