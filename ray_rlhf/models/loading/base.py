"""The model that a run starts from: its base, with its vocabulary, and its starting adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
import transformers as hf
from tokenizers import Tokenizer
from tokenizers.models import BPE

from ray_rlhf.config.model import ModelSettings
from ray_rlhf.config.specs import ModelSpec
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.storage import local_path
from ray_rlhf.core.waiting import waiting
from ray_rlhf.models.loading.cache import load_cached
from ray_rlhf.models.loading.classes import Kind
from ray_rlhf.models.loading.lazy import read, replace_tensors
from ray_rlhf.models.loading.pretrained import load_frozen, load_skeleton, refuse_incomplete
from ray_rlhf.models.loading.sharding import BlockShards
from ray_rlhf.models.loading.streaming import is_streamed, load_weights
from ray_rlhf.models.loading.vocabulary import fit_vocabulary
from ray_rlhf.models.lora.files import StoredAdapter, published_start, read_adapter
from ray_rlhf.models.lora.merging import merge_lora
from ray_rlhf.models.modules import decoder_blocks, head_modules
from ray_rlhf.models.quantization.weights import round_weights
from ray_rlhf.text.tokenizer import end_tokens, extended_tokenizer, special_ids

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "*.tiktoken", "tekken.json")
_tokenizer_is_optional = ContextVar("tokenizer_is_optional", default=False)


@dataclass
class Base:
    """A frozen pretrained model, its tokenizer, and the adapter that the run starts from."""

    model: hf.PreTrainedModel
    tokenizer: hf.PreTrainedTokenizerBase
    start: StoredAdapter  # empty without `model.adapter`; not yet added to the model
    added: range  # the ids of the tokens that this run adds to the embeddings
    untrained: list[str] = field(default_factory=list)  # a classifier's tensors that are random
    shards: BlockShards | None = None

    @property
    def embedded_tokens(self) -> int:
        return len(self.model.get_input_embeddings().weight)

    def copy_sharing_weights(self) -> Self:
        """A copy of the modules that shares the frozen weights' memory, to add adapters to."""
        heads = [module.parameters() for module in head_modules(self.model).values()]
        frozen = set(self.model.parameters()).difference(*heads)
        shared: dict[int, Any] = {
            id(parameter): type(parameter)(parameter.data, False) for parameter in frozen
        }
        return deepcopy(self, shared | {id(self.tokenizer): self.tokenizer})


def run_base(spec: ModelSpec, learning: bool, cache_slot: str = "base") -> Base:
    """The base on this process's device. A sweep's trials load it only once."""
    classifier, frozen = spec.parts.score_head, spec.lora is not None
    seed = spec.seed if learning and classifier else None

    def load() -> Base:
        return load_base(spec.base, classifier, seed, frozen)

    if learning and spec.shards_blocks:  # a whole copy would undo the sharding
        load_cached(cache_slot, None, lambda: None)
        return _sharded_base(spec, seed) if spec.lora else load()
    return load_cached(
        cache_slot, (base_key(spec.base), classifier, seed, frozen), load
    ).copy_sharing_weights()


@waiting("Loading the model")
def load_base(
    settings: ModelSettings, classifier: bool = False, seed: int | None = None, frozen: bool = True
) -> Base:
    """A language model, or a classifier with one output. A new head needs a `seed`.

    Unless its blocks stay `frozen`, a checkpoint that is stored quantised is unpacked.
    """
    base = open_base(settings, classifier, seed, is_streamed(settings))
    load_weights(base.model, settings, frozen=frozen)
    return base


def open_base(
    settings: ModelSettings, classifier: bool = False, seed: int | None = None, lazy: bool = True
) -> Base:
    """The same on the CPU and not quantised. With `lazy`, its matrices are not read yet."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed or 0)
        model, missing = load_frozen(settings, kind_of(classifier), lazy)
    base = _with_rows_for_special_tokens(_fitted(model, settings), settings)
    if classifier:
        base.untrained = missing = _fit_head(base, missing)
    if seed is not None:
        head = tuple(f"{name}." for name in head_modules(model))
        missing = [name for name in missing if not name.startswith(head)]
    refuse_incomplete(settings.adapter or settings.name, model, missing)
    return base


def merged_base(
    settings: ModelSettings,
    classifier: bool = False,
    seed: int | None = None,
    dtype: torch.dtype | None = None,
) -> Base:
    """A plain, lazy model with the weights that a run computes with, its adapter included.

    It ends a response where the sampler would.
    """
    base = open_base(settings, classifier, seed)
    model = base.model
    round_weights(model, settings)
    merge_lora(model, base.start.lora_weights, dtype)
    if dtype:
        replace_tensors(
            model, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor
        )
    if model.can_generate():
        model.generation_config.eos_token_id = end_tokens(base.tokenizer, model)
        model.generation_config.pad_token_id = base.tokenizer.pad_token_id
    return base


def _sharded_base(spec: ModelSpec, seed: int | None) -> Base:
    base = open_base(spec.base, spec.parts.score_head, seed)
    base.shards = BlockShards(decoder_blocks(base.model), spec.offloads_blocks)
    load_weights(base.model, spec.base, base.shards)
    return base


def base_skeleton(settings: ModelSettings, classifier: bool = False) -> Base:
    def load() -> Base:
        model = load_skeleton(settings, kind_of(classifier))
        return _fitted(model, settings, bare)

    bare = _tokenizer_is_optional.get() and lacks_tokenizer(settings)
    key = base_key(settings) | {"special_tokens": None}, classifier, bare
    base = load_cached("skeleton", key, load).copy_sharing_weights()
    return _with_rows_for_special_tokens(base, settings)


@contextmanager
def without_tokenizers() -> Iterator[None]:
    """In the block, the skeleton of a folder that has no tokenizer gets an empty one."""
    before = _tokenizer_is_optional.set(True)
    try:
        yield
    finally:
        _tokenizer_is_optional.reset(before)


def lacks_tokenizer(settings: ModelSettings) -> bool:
    folder = Path(local_path(settings.name))
    return folder.is_dir() and not any(any(folder.glob(name)) for name in _TOKENIZER_FILES)


def base_key(settings: ModelSettings) -> dict[str, Any]:
    """Equal for settings that give the same frozen weights."""
    return settings.model_dump(exclude={"num_layers_unfrozen"})


def kind_of(classifier: bool) -> Kind:
    return "reward model" if classifier else "language model"


def _fitted(model: hf.PreTrainedModel, settings: ModelSettings, bare: bool = False) -> Base:
    tokenizer, added = (_empty_tokenizer(), range(0)) if bare else extended_tokenizer(settings)
    source = settings.adapter or published_start(settings.name, settings.revision)
    start = read_adapter(source, model, settings.adapter_revision) if source else StoredAdapter()
    fit_vocabulary(model, start, added)
    return Base(model, tokenizer, start, added)


def _empty_tokenizer() -> hf.PreTrainedTokenizerBase:
    return hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(BPE()))


def _with_rows_for_special_tokens(base: Base, settings: ModelSettings) -> Base:
    """Grow the embeddings only for a token that is used: Gemma 3 has one that text never has."""
    rows = base.embedded_tokens
    if (last := max(special_ids(base.tokenizer, settings), default=0)) >= rows:
        base.added = range(rows, max(len(base.tokenizer), last + 1))
        fit_vocabulary(base.model, StoredAdapter(), base.added)
    return base


def _fit_head(base: Base, missing: list[str]) -> list[str]:
    """Load the adapter's head in float32, and return the tensors that are still missing."""
    model, start = base.model, base.start
    for module in head_modules(model).values():
        replace_tensors(module, read)
        module.float().register_forward_pre_hook(lambda _, args: (args[0].float(), *args[1:]))
    own = dict(model.named_parameters())
    for name in own.keys() & start.head.keys():
        if own[name].shape != start.head[name].shape:
            raise InputError(f"the adapter's head has {len(start.head[name])} outputs, and not one")
        own[name].data.copy_(start.head[name])
    # transformers scores a decoder at its last non-pad token, which would skip the end token.
    config = model.config.get_text_config()
    if config.pad_token_id == base.tokenizer.eos_token_id:
        config.pad_token_id = None
    return [name for name in missing if name not in start.head]
