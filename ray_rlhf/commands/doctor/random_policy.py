"""A random model with a random adapter: as ray-rlhf runs it, and as transformers and PEFT do."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers
import torch
import transformers as hf
from torch import Tensor

from ray_rlhf.commands.doctor.plain import plain_model
from ray_rlhf.config.loading import load_config
from ray_rlhf.config.settings import Config
from ray_rlhf.config.to_specs import sampler_spec
from ray_rlhf.core import hardware
from ray_rlhf.core.records import Prompt, Request, Sample
from ray_rlhf.models.loading.pretrained import save_model
from ray_rlhf.models.loading.saving import save_result
from ray_rlhf.models.policy import Policy
from ray_rlhf.planning.auto import resolve
from ray_rlhf.rollout.protocol import in_chunks
from ray_rlhf.rollout.sampler import NativeSampler

GROUP = 8


class Mismatch(Exception):
    """A path's result is not the plain one's."""


def flattened(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def write_random_model(folder: Path, architecture: str, **shape: Any) -> Path:
    """Its tokenizer has the words t0, t1 and so on; t0 ends a response."""
    config = hf.AutoConfig.for_model(architecture, eos_token_id=0, bos_token_id=None, **shape)
    torch.manual_seed(0)
    with hardware.device():
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    save_model(model.cpu(), folder)
    words = tokenizers.models.WordLevel({f"t{n}": n for n in range(config.vocab_size)}, "t1")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="t0")
    tokenizer.save_pretrained(folder)
    # Otherwise transformers would choose the architecture's own tokenizer class.
    config.tokenizer_class = type(tokenizer).__name__
    config.save_pretrained(folder)
    return folder


def settings(model: Path | str, *overrides: str) -> Config:
    """GRPO with LoRA on every block, as `auto` sets it up on this device."""
    given = {
        "model": {"name": str(model)},
        "algorithm": {"name": "grpo", "kl_coef": 0},
        "rollout": {"samples_per_prompt": GROUP, "max_new_tokens": 16},
        "train": {"steps": 1, "batch_size": 2 * GROUP, "learning_rate": 1e-3},
    }
    config, found = load_config(given, overrides), hardware.probe()
    native = found.native_bfloat16
    return resolve(config, rows=1, cuda=found.cuda, native_bfloat16=native, gpus=0)[0]


class RandomPolicy:
    def __init__(self, config: Config, policy: Policy, randomize: bool = True) -> None:
        """A new adapter is zero, which would hide a fault in its products, so `randomize` it."""
        generator = torch.Generator().manual_seed(0)
        for tensor in policy.trainable["policy"].values() if randomize else ():
            tensor.data.copy_(0.02 * torch.randn(tensor.shape, generator=generator))
        self.policy, self.sampler = policy, NativeSampler(sampler_spec(config), policy)

    def sample(self, prompts: list[list[int]], group: int = GROUP) -> list[Sample]:
        """A group of responses to each prompt."""
        rows = [ids for ids in prompts for _ in range(group)]
        request = Request(rows, [(row,) for row in range(len(rows))], 1.0, 2**30)
        (finished,) = in_chunks(self.sampler, request, len(rows))
        return [
            Sample(Prompt("", rows[row]), response) for row, response in finished.responses.items()
        ]

    def plain(self, dtype: torch.dtype) -> Any:
        """PEFT's model, with the same adapter."""
        with TemporaryDirectory(prefix="ray-rlhf-") as folder:
            save_result(self.policy, Path(folder))
            return plain_model(self.policy.spec.base, dtype, Path(folder))
