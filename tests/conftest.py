import gc
import os
import secrets

# Before any library reads them: the tests use no GPU, and no address but loopback.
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
# Tests run side by side. Ray's workers must neither yield their cores, nor spin on them.
os.environ |= {"RAY_worker_niceness": "0", "OMP_WAIT_POLICY": "PASSIVE"}

import pytest
import requests
import yaml

from ray_rlhf import notices
from tests import kit, tiny


@pytest.fixture(autouse=True)
def _quick_collections():
    """Every run collects garbage, and would visit all the libraries' objects to do so."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_earlier_notices():
    notices.take()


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
    kit.write_lines(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in kit.PROMPTS])
    kit.write_lines(folder / "rows.jsonl", kit.ROWS)
    (folder / "mine.py").write_text(
        "def vowels(responses):\n"
        "    return [sum(map(text.count, 'aeiou')) for text in responses]\n"
        "def broken(responses):\n"
        "    return 1 / 0\n"
    )
    settings = {
        "model": {"name": gpt2, "num_layers_unfrozen": 2, "dtype": "float32"},
        "data": {"train": "prompts.jsonl", "eval": "prompts.jsonl"},
        "algorithm": {"name": "grpo"},
        "rollout": {"max_new_tokens": 6, "samples_per_prompt": 4},
        "rewards": [{"type": "function", "path": "mine.py:vowels"}],
        "train": {"steps": 3, "batch_size": 16, "learning_rate": 0.01},
    }
    (folder / "tiny.yaml").write_text(yaml.safe_dump(settings))
    offline = {
        "model": settings["model"],
        "lora": {"rank": 4, "alpha": 12},
        "data": {"train": "rows.jsonl", "eval": "rows.jsonl"},
        "algorithm": {"name": "sft"},
        "rollout": {"max_new_tokens": 6},
        "train": {"steps": 3, "learning_rate": 0.01},
        "cluster": {"inline": True},
    }
    (folder / "offline.yaml").write_text(yaml.safe_dump(offline))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """The address of an empty bucket on loopback."""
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
