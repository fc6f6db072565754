"""The command line and the environment of a vLLM server that we start."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError

from ray_rlhf.config.paths import expanded
from ray_rlhf.config.specs import SamplerSpec
from ray_rlhf.config.vllm import HEADROOM, vllm_refusal
from ray_rlhf.core import hardware
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.storage import local_path
from ray_rlhf.models.loading.classes import read_config
from ray_rlhf.rollout.vllm.adapter import ServedAdapter
from ray_rlhf.rollout.vllm.images import server_flags
from ray_rlhf.store.pretrained import loading

# Those that would give it our packages, or the learner's process group.
_NOT_INHERITED = ("PYTHONPATH", "PYTHONHOME", "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_")
_MODEL_FILES = ["model*.safetensors", "*.json", "*.py", "*.txt", "*.model", "*.tiktoken"]
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)


def find_command(command: str) -> list[str]:
    """`make vllm` builds its environment beside ours, as `.venv-vllm`."""
    program, *words = shlex.split(command)
    path = os.pathsep.join([*os.get_exec_path(), f"{sys.prefix}-vllm/bin"])
    if not (found := shutil.which(expanded(program), path=path)):
        raise InputError(
            f"rollout.vllm.command: there is no program '{program}'. Install vLLM in an "
            "environment of its own, as `make vllm` does, and name its bin/vllm; or join a server "
            "with rollout.vllm.urls"
        )
    return [str(Path(found).absolute()), *words]


def command_line(
    spec: SamplerSpec, adapter: ServedAdapter, port: int, images: bool = False
) -> list[str]:
    """The user's `args` come last, and so override ours."""
    assert spec.vllm
    vllm, model = spec.vllm, spec.model.base
    options = {
        "--host": "127.0.0.1",
        "--port": port,
        "--dtype": model.dtype,
        "--load-format": "safetensors",
        "--tensor-parallel-size": vllm.tensor_parallel,
        "--max-model-len": adapter.max_tokens,
        "--max-num-seqs": spec.rows,
        "--max-lora-rank": adapter.max_rank,
        "--generation-config": "vllm",
        "--logprobs-mode": "processed_logprobs",  # after the temperature, top-k and top-p
    }
    flags = ["--enable-lora", "--disable-uvicorn-access-log"]
    if model.trust_remote_code:
        flags.append("--trust-remote-code")
    stored = read_config(model.name, model.trust_remote_code, model.revision)
    if images:
        flags += [*server_flags(model), "--limit-mm-per-prompt", '{"video": 0, "audio": 0}']
    elif stored.get_text_config() is not stored:
        flags.append("--language-model-only")
    if on_gpus := bool(vllm.gpus and hardware.gpu_count()):
        if model.dtype == "float32":
            raise vllm_refusal("has no LoRA kernels for model.dtype: float32 on a GPU")
        if (free := _free_share(vllm.tensor_parallel)) is not None:
            options["--gpu-memory-utilization"] = round(free - HEADROOM, 2)
        if vllm.shares_gpus:
            flags.append("--enable-sleep-mode")
    else:  # on a CPU, a seeded request crashes a chunked prefill
        options["--max-num-batched-tokens"] = max(adapter.max_tokens, spec.rows)
        flags.append("--no-enable-chunked-prefill")
    if not (spec.compile or (spec.cuda_graphs and on_gpus)):
        flags.append("--enforce-eager")
    ours = [str(word) for pair in options.items() for word in pair]
    serve = [*find_command(vllm.command), "serve", _model_folder(model.name, model.revision)]
    return [*serve, *ours, *flags, *vllm.args]


def environment(spec: SamplerSpec, program: str, url: str, key: str) -> dict[str, str]:
    assert spec.vllm
    inherited = {k: value for k, value in os.environ.items() if not k.startswith(_NOT_INHERITED)}
    defaults = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    ours = {
        "PATH": os.pathsep.join([str(Path(program).parent), *os.get_exec_path()]),
        "VLLM_API_KEY": key,  # other users of the machine can reach loopback
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_MAX_STOP_STRINGS": str(max(len(spec.sampling.stop), 4)),
        "VLLM_SERVER_DEV_MODE": str(int(spec.vllm.shares_gpus)),  # for /sleep and /wake_up
        # By default it reports its use, and opens a socket to a public address to learn its own.
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    # On a GPU it would also look for kernels to download. As its own proxy, it finds none.
    for name, value in {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1"}.items():
        ours |= {name: value, name.upper(): value}
    hidden = {} if spec.vllm.gpus else {"CUDA_VISIBLE_DEVICES": ""}
    return defaults | inherited | ours | hidden


def _free_share(count: int) -> float | None:
    """The share of its memory that is free on each of the first `count` GPUs, or None if unknown.

    Asking torch would leave a CUDA context on each.
    """
    ids = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[:count]
    ids = ids if all(ids) else [str(gpu) for gpu in range(count)]
    query = ["nvidia-smi", "--query-gpu=memory.free,memory.total", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError, subprocess.CalledProcessError):  # as under MIG
        listed = subprocess.check_output([*query, f"--id={','.join(ids)}"], text=True)
        sizes = (map(float, line.split(",")) for line in listed.splitlines())
        return min(free / total for free, total in sizes)
    return None


def _model_folder(name: str, revision: str | None) -> str:
    """A hub model is downloaded here, since the server may not call out."""
    if Path(folder := local_path(name)).exists():
        return folder
    with loading("the model", name):
        with suppress(OSError):  # a mirror may list no files
            snapshot_download(
                name, revision=revision, allow_patterns=_MODEL_FILES, ignore_patterns="*/*"
            )
        return _fetched_by_name(name, revision)


def _fetched_by_name(name: str, revision: str | None) -> str:
    """The folder in the hub's cache, which already has the config and the tokenizer."""
    fetch = partial(hf_hub_download, name, revision=revision)
    for file in _PROCESSOR_FILES:
        with suppress(EntryNotFoundError):
            fetch(file)
    try:
        return str(Path(fetch("model.safetensors")).parent)
    except EntryNotFoundError:
        index = Path(fetch("model.safetensors.index.json"))
    for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
        fetch(shard)
    return str(index.parent)
