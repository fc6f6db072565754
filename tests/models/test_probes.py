"""The probes find planted faults in every dtype, say each fallback's cause, and raise an OOM."""

from itertools import count

import pytest
import torch
from transformers.cache_utils import DynamicLayer

from ray_rlhf import InputError
from ray_rlhf.core import notices
from ray_rlhf.models.backbone import Backbone
from ray_rlhf.models.comparing import Comparer
from ray_rlhf.models.loading.base import load_base
from ray_rlhf.models.probe_text import SENTENCES, probe_rows
from ray_rlhf.rollout.padded_batch import Caching, caching_of
from tests import faults, kit, tiny

DTYPES = ["float32", "bfloat16", "float16"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.language_model(tmp_path_factory.mktemp("llama"), "llama")


def base_of(name, dtype="float32"):
    return load_base(kit.settings(name, f"model.dtype={dtype}").model)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sound_model_takes_every_fast_path_and_nothing_is_said(llama, dtype):
    backbone = Backbone(base_of(llama, dtype), 1)
    assert backbone.packs(10**6) and backbone.replays and caching_of(backbone) is Caching.PADDED
    assert not backbone.fallbacks and not notices.take()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("plant", "path", "cause"),
    [
        (faults.ignored_positions, "packing", "it ignores the positions of packed rows"),
        (faults.recurrence, "packing", "carries state from token to token"),
        (faults.wrong_scale, "packing", "its attention is not a plain causal softmax"),
        (faults.crashing_attention, "packing", "it fails on packed rows (no such kernel)"),
        (faults.side_channel, "trunk replay", "need more from it than its hidden states"),
        (faults.capped_logits, "plain head", "it caps, scales or masks its head's output"),
    ],
)
def test_a_planted_fault_costs_its_own_fast_path_and_is_said_with_its_cause(
    llama, monkeypatch, dtype, plant, path, cause
):
    plant(monkeypatch)
    backbone = Backbone(base_of(llama, dtype), 1)
    assert list(backbone.fallbacks) == [path]
    assert backbone.packs(8) == (path != "packing") and backbone.replays == (path != "trunk replay")
    (said,) = notices.take()
    assert said.startswith("LlamaForCausalLM") and cause in said


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_kernel_that_is_wrong_only_in_16_bits_is_not_blamed_on_the_model(
    llama, monkeypatch, dtype
):
    faults.wrong_scale_in_16_bits(monkeypatch)
    fallback = Backbone(base_of(llama, dtype), 1).fallbacks["packing"]
    assert f"our attention in torch.{dtype} differs" in fallback.message and not fallback.by_design


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_model_that_looks_ahead_is_refused(llama, monkeypatch, dtype):
    faults.look_ahead(monkeypatch)
    with pytest.raises(InputError, match="it is not causal"):
        Backbone(base_of(llama, dtype), 1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_wrong_cache_is_not_used(llama, monkeypatch, dtype):
    def fading(layer, *args, usual=DynamicLayer.update, **kwargs):
        keys, values = usual(layer, *args, **kwargs)
        layer.values = 0.8 * values
        return keys, values

    monkeypatch.setattr(DynamicLayer, "update", fading)
    assert caching_of(Backbone(base_of(llama, dtype), 1)) is Caching.NONE
    (said,) = notices.take()
    assert "its cache is missing or wrong" in said


@pytest.mark.parametrize(
    ("architecture", "cause"),
    [("t5", "it is an encoder-decoder"), ("bloom", "with eager attention, and not SDPA")],
)
def test_an_architecture_that_cannot_pack_is_told_why(tmp_path, architecture, cause):
    backbone = Backbone(base_of(tiny.language_model(tmp_path, architecture)), 1)
    (said,) = notices.take()
    assert cause in said and backbone.fallbacks["packing"].by_design


def test_rows_too_long_to_pack_are_said_once_when_they_come(tmp_path):
    backbone = Backbone(base_of(tiny.language_model(tmp_path, "llama", attention_chunk_size=6)), 1)
    assert backbone.packs(6) and not notices.take()
    assert not backbone.packs(7)
    (said,) = notices.take()
    assert "rows of over 6 tokens" in said and "it attends in chunks" in said
    assert not backbone.packs(8) and not notices.take()


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_out_of_memory_in_any_pass_of_any_probe_is_raised(llama, dtype):
    def run_out(*_):
        if next(passes) == failing:
            raise torch.OutOfMemoryError("the device is full")

    failing = 0
    while True:
        base, passes = base_of(llama, dtype), count()
        base.model.get_input_embeddings().register_forward_hook(run_out)
        try:
            caching_of(Backbone(base, 1))
        except torch.OutOfMemoryError:
            assert not notices.take()
            failing += 1
        else:
            break
    assert next(passes) == failing > 10, "a probe swallowed the error"


def test_out_of_memory_in_our_attention_is_raised(llama, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError("the device is full")

    monkeypatch.setattr(faults.TiledKernel, "__call__", run_out)
    with pytest.raises(torch.OutOfMemoryError):
        Backbone(base_of(llama), 1)


def test_a_difference_is_a_fault_only_beyond_the_plain_paths_own():
    comparer, plain = Comparer(torch.bfloat16), torch.ones(2, 5, 4)

    def fault(found, again):
        return comparer.fault([found * plain], [plain], lambda: [again * plain])

    assert fault(1.3, again=1.1) is None
    assert fault(1.03, again=1.001) == "by 0.03 of the norm, where rounding explains 0.0041"
    assert fault(torch.nan, again=1.1)


def test_the_probes_run_on_real_text():
    tokenizer = tiny.tokenizer()
    rows = probe_rows(tokenizer, tiny.VOCABULARY, 8)
    assert [len(row) for row in rows] == [8] * 3
    assert all(map(str.startswith, SENTENCES, tokenizer.batch_decode(rows)))
