"""The environment variables that the driver passes to every worker."""

import os

from huggingface_hub import get_token

from ray_rlhf.config.secrets import variables
from ray_rlhf.config.settings import Config

_PASSED_ON = "HF_ENDPOINT", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "AWS_", "VLLM_API_KEY"


def driver_secrets(config: Config) -> dict[str, str]:
    """The credentials for the hub, for S3 and for vLLM, and each `${env:NAME}`."""
    named = variables(config)
    own = {k: value for k, value in os.environ.items() if k.startswith(_PASSED_ON) or k in named}
    return own | ({"HF_TOKEN": token} if (token := get_token()) else {})  # also `hf auth login`'s
