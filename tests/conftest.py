import gc
import os
import secrets
import signal

# Only the downloads of tests/pretrained may reach the hub, and they keep the user's own choice.
os.environ.setdefault("USERS_HF_HUB_OFFLINE", os.environ.get("HF_HUB_OFFLINE", "0"))
# Before any library reads them: the tests use no GPU, and no network but loopback.
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
}
os.environ.pop("RAY_ADDRESS", None)
# Whether a wait lasts long enough to be shown depends on the machine's load.
os.environ["RAY_RLHF_PROGRESS"] = "0"
# Tests run side by side. Ray's workers must neither yield their cores, nor spin on them.
os.environ |= {"RAY_worker_niceness": "0", "OMP_WAIT_POLICY": "PASSIVE"}

import pytest
import requests
import torch

from ray_rlhf.core import notices, retrying
from tests import kit, tiny


def pytest_collection_modifyitems(items):
    """The files that are long or often wait go first, so that the quick ones fill the gaps."""
    slow = ("test_on_ray.py", "test_session.py", "test_ranks.py", "test_sizing.py")
    slow += ("test_outages.py", "test_cuda.py", "test_sweep.py", "test_batches.py")
    items.sort(key=lambda item: item.path.name not in slow)


@pytest.fixture(autouse=True)
def _quick_collections():
    """Every run collects garbage, and would visit all the libraries' objects to do so."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    """Triton's bindings would report every frozen object of theirs as a leak at exit."""
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """Only a power cut would show the difference."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def _plain_linear(monkeypatch):
    """ZeRO-3 replaces this function for the rest of the process."""
    monkeypatch.setattr(torch.nn.functional, "linear", torch.nn.functional.linear)


@pytest.fixture(autouse=True)
def _ctrl_c_works():
    """A shell starts its background jobs with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _no_earlier_notices():
    notices.take()


@pytest.fixture
def short_pauses(monkeypatch):
    """Between retries, unless the service asks for longer."""
    monkeypatch.setattr(retrying, "_BACKOFF", lambda state: 0.02)


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return tiny.language_model(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    return tiny.language_model(tmp_path_factory.mktemp("t5"), "t5")


@pytest.fixture
def project(tmp_path, gpt2, monkeypatch):
    """The working directory, holding a user's configs, data and reward."""
    folder = tmp_path / "project"
    folder.mkdir()
    kit.write_project(folder, gpt2)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """The URI of an empty bucket on loopback."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint, bucket = f"http://127.0.0.1:{server.get_host_and_port()[1]}", secrets.token_hex(4)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "for-moto")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    requests.put(f"{endpoint}/{bucket}").raise_for_status()
    yield f"s3://{bucket}"
    server.stop()
