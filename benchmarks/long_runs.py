"""What a run uploads to S3, the memory that resuming takes, and the report's time, by length."""

import argparse
import logging
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

import requests
from moto.server import DomainDispatcherApplication, create_backend_app
from running import metrics, python, ray_rlhf, write_rows
from tiny_runs import prepare
from werkzeug.serving import make_server

JUDGE = "rewards.1={type: function, path: 'FOLDER/reward.py:vowels', id: judge, eval_only: true}"
# A child's own `ru_maxrss` would start at this process's size.
MEASURED = """
import atexit, runpy
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
runpy.run_module("ray_rlhf", run_name="__main__")
"""


class Bucket:
    """moto's S3 on loopback, which counts the bytes that it receives."""

    def __init__(self):
        self.received, self.moto = 0, DomainDispatcherApplication(create_backend_app)
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = make_server("127.0.0.1", 0, self, threaded=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ.update(
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.port}",
            AWS_ACCESS_KEY_ID="for-moto",
            AWS_SECRET_ACCESS_KEY="for-moto",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
        )
        requests.put(f"http://127.0.0.1:{server.port}/bucket").raise_for_status()

    def __call__(self, request, respond):
        size = request.get("HTTP_X_AMZ_DECODED_CONTENT_LENGTH") or request.get("CONTENT_LENGTH")
        self.received += int(size or 0)
        return self.moto(request, respond)


def measured(*arguments):
    """A command's seconds, and its peak memory in MiB."""
    began = time.monotonic()
    peak = python("-c", MEASURED, *arguments).split()[-1]
    return time.monotonic() - began, int(peak) / 1024


def uploads(config, out, steps):
    long_prompts = write_rows(
        out / "long.jsonl", [{"prompt": f"{n} " + "sea " * 10_000} for n in range(2)]
    )
    train = "train", config, "cluster.inline=true", "train.checkpoint_every=10"
    train += f"data.train={long_prompts}", "data.max_prompt_tokens=16", "eval.every=10"
    bucket = Bucket()
    print("| steps | MB uploaded | peak MiB on resuming |\n| --- | --- | --- |")
    for count in (steps, 10 * steps):
        run, before = (*train, f"output_dir=s3://bucket/{count}"), bucket.received
        ray_rlhf(*run, f"train.steps={count}")
        sent = bucket.received - before
        shutil.rmtree(out / "cache")
        _, peak = measured(*run, f"train.steps={count + 1}")
        print(f"| {count} | {sent / 1e6:.1f} | {peak:.0f} |", flush=True)


def reports(config, out):
    """Of a real run whose last line of metrics is repeated."""
    run, judge = out / "reported", JUDGE.replace("FOLDER", str(out))
    ray_rlhf("train", config, "cluster.inline=true", judge, f"output_dir={run}")
    line = metrics(run)[-1]
    print("| evaluations | seconds for the report | peak MiB |\n| --- | --- | --- |")
    for count in (500, 5_000, 50_000):
        write_rows(run / "metrics.jsonl", (line | {"step": step} for step in range(count)))
        seconds, peak = measured("report", run)
        print(f"| {count:,} | {seconds:.1f} | {peak:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="of the shorter run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        config = prepare(out := Path(folder))
        uploads(config, out, args.steps)
        reports(config, out)


if __name__ == "__main__":
    main()
