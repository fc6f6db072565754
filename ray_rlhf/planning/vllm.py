"""Refusing, before any worker starts, a run that vLLM cannot sample for."""

from ray_rlhf.config.settings import Config
from ray_rlhf.config.to_specs import adapter_spec, length_spec, server_spec
from ray_rlhf.rollout.vllm.adapter import ServedAdapter
from ray_rlhf.rollout.vllm.joined import JoinedServer
from ray_rlhf.rollout.vllm.launch import find_command


def check_vllm(config: Config, on_this_machine: bool) -> None:
    """On a cluster, the command is looked for on the rollout worker's node instead."""
    adapter, spec = served_adapter(config), server_spec(config)
    for url in spec.urls:
        JoinedServer(spec, url, adapter).check(adapter.max_tokens)
    if config.rollout.starts_vllm and on_this_machine:
        find_command(config.rollout.vllm.command)


def served_adapter(config: Config) -> ServedAdapter:
    """Refuses a model that vLLM cannot serve. vLLM need not be installed."""
    shards = config.rollout.vllm.tensor_parallel
    return ServedAdapter(adapter_spec(config), length_spec(config), shards)
