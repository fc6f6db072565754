"""Train with two judges, a joined vLLM server and S3, and let each fail for a minute.

python benchmarks/outages.py [--seconds 60] [KEY=VALUE ...]

The services are the tests' mocks. The run must end as one does that had no outage.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from tempfile import mkdtemp

import requests
from moto.server import ThreadedMotoServer
from running import metrics
from tiny_runs import identical, kit, prepare, start

from tests import services
from tests.rollout.stand_in import serving


def train(config, name, vllm, moto, seconds, overrides):
    """Returns the run, downloaded from S3, and the outages that it met."""
    uri, began = f"s3://bucket/{name}", time.monotonic()
    with services.all_four(vllm, moto, seconds) as (settings, endpoint, outages):
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        run = config.with_name(name)
        given = [*settings, "train.checkpoint_every=1", f"output_dir={uri}", *overrides]
        if start(config, run, *given).wait():
            sys.exit(Path(f"{run}.txt").read_text())
    os.environ["AWS_ENDPOINT_URL"] = moto
    print(f"{name}: {time.monotonic() - began:.0f} s", flush=True)
    return kit.download(uri, run), outages


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    seconds, out = options.seconds, Path(mkdtemp(prefix="outages-"))
    print(f"The runs are in {out}", flush=True)
    os.environ |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "for-moto")
    os.environ |= {"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
    os.environ["XDG_CACHE_HOME"] = str(out / "cache")
    (store := ThreadedMotoServer("127.0.0.1", port=0, verbose=False)).start()
    moto = f"http://127.0.0.1:{store.get_host_and_port()[1]}"
    requests.put(f"{moto}/bucket").raise_for_status()
    config = prepare(out)
    with serving(str(out / "model")) as vllm:
        unbroken, _ = train(config, "unbroken", vllm.url, moto, 0, options.overrides)
        broken, outages = train(config, "broken", vllm.url, moto, seconds, options.overrides)
    store.stop()
    for name, outage in outages.items():
        print(f"{name} failed {outage.failed} requests in {seconds:g} s")
    same = identical(broken, unbroken)
    print(f"The adapter and samples of {metrics(broken)[-1]['step']} steps are identical: {same}")
    sys.exit(not (same and all(outage.failed for outage in outages.values())))
