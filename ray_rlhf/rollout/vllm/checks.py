"""Refusing, before any worker starts, a run that vLLM cannot sample for."""

from ray_rlhf.config.settings import Config
from ray_rlhf.rollout.vllm.adapter import ServedAdapter
from ray_rlhf.rollout.vllm.joined import JoinedServer
from ray_rlhf.rollout.vllm.launch import find_command


def check_vllm(config: Config, on_this_machine: bool) -> None:
    """On a cluster, the command is looked for on the rollout worker's node instead."""
    adapter = ServedAdapter(config)
    for url in config.rollout.vllm.urls:
        JoinedServer(config, url, adapter).check()
    if config.rollout.starts_vllm and on_this_machine:
        find_command(config)
