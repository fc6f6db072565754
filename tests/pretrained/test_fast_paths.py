"""Trained models have outliers that random ones lack, and must take the fast paths all the same."""

import json
from contextlib import closing

import pytest
import torch
import transformers as hf

from ray_rlhf.core import notices
from ray_rlhf.core.errors import RunError
from ray_rlhf.models.backbone import Backbone
from ray_rlhf.models.loading.base import load_base
from ray_rlhf.models.probe_text import SENTENCES
from ray_rlhf.rewards.scorer import Scorer
from ray_rlhf.rollout.padded_batch import Caching, caching_of
from ray_rlhf.training.sampler_check import check_vllm_gap
from tests import faults, kit

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-70m"
DECODERS = [
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    PYTHIA,
    SMOLLM,
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
]
SEQ2SEQ = ["google-t5/t5-small", "google/flan-t5-small"]
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

in_both_dtypes = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def checked_sampler(folder, dtype):
    """A sampler whose log-probs the learner has confirmed, from the trunk's recorded output."""
    overrides = "algorithm.name=grpo", "model.num_layers_unfrozen=2", f"model.dtype={dtype}"
    config = kit.settings(folder, *overrides, "rollout.chunk_size=4", "rollout.max_new_tokens=6")
    policy = kit.policy(config)
    sampler = kit.sampler(config, policy)
    prompts = policy.base.tokenizer(["The capital of France is", "Once upon a"])["input_ids"]
    samples = kit.draw(sampler, prompts=[prompts[0], *prompts])
    assert policy.backbone.replays and all(sample.response.trunk for sample in samples)
    with torch.no_grad():
        gaps = policy(kit.tokens(samples)).logprobs - kit.sampled_logprobs(samples)
    # In bfloat16, plain Pythia differs from itself by 0.2 when it rounds differently.
    in_bfloat16 = 0.6 if "pythia" in folder else 0.15
    assert gaps.abs().mean() <= (5e-3 if dtype == "float32" else in_bfloat16)
    return sampler


@in_both_dtypes
@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_takes_every_fast_path(pretrained, name, dtype):
    sampler = checked_sampler(pretrained(name), dtype)
    assert not sampler.backbone.fallbacks and not notices.take()
    assert sampler.backbone.packs(10**6) and sampler.engine.decode_steps > 0


@in_both_dtypes
@pytest.mark.parametrize("name", SEQ2SEQ)
def test_an_encoder_decoder_gives_up_only_packing(pretrained, name, dtype):
    backbone = checked_sampler(pretrained(name), dtype).backbone
    assert caching_of(backbone) is Caching.PADDED and list(backbone.fallbacks) == ["packing"]
    (said,) = notices.take()
    assert "as it is an encoder-decoder" in said


@in_both_dtypes
def test_a_classifier_scores_a_padded_batch_as_transformers_scores_each_text(pretrained, dtype):
    folder = pretrained(CLASSIFIER)
    reward = {"type": "model", "name": folder, "label": "POSITIVE"}
    config = kit.settings("none", f"model.dtype={dtype}", rewards=[reward])
    texts = ["A wonderful film.", "It was dull, and far too long.", *SENTENCES]
    found = Scorer(config).score([kit.sample(text=text) for text in texts], 1, False).total
    plain = hf.pipeline("text-classification", folder, top_k=None)(texts)
    expected = [row["score"] for rows in plain for row in rows if row["label"] == "POSITIVE"]
    assert list(found) == pytest.approx(expected, abs=1e-4 if dtype == "float32" else 0.03)
    assert not notices.take()


@pytest.mark.parametrize(
    ("plant", "path"),
    [
        (faults.ignored_positions, "packing"),
        (faults.recurrence, "packing"),
        (faults.wrong_scale, "packing"),
        (faults.wrong_scale_in_16_bits, "packing"),
        (faults.side_channel, "trunk replay"),
        (faults.capped_logits, "plain head"),
    ],
)
def test_a_trained_models_rounding_does_not_hide_a_fault(pretrained, monkeypatch, plant, path):
    base = load_base(kit.settings(pretrained(SMOLLM), "model.dtype=bfloat16").model)
    plant(monkeypatch)
    assert list(Backbone(base, 2).fallbacks) == [path]


@pytest.mark.parametrize(
    ("name", "dtype", "failed"),
    [
        (SMOLLM, "auto", []),
        (DECODERS[0], "float32", []),
        kit.long(PYTHIA, "bfloat16", ["precision"]),
    ],
)
def test_doctor_tells_rounding_from_a_fault(pretrained, name, dtype, failed):
    arguments = pretrained(name), "--dtype", dtype, "--json"
    checks = json.loads(kit.command("doctor", *arguments, status=len(failed)).stdout)["checks"]
    assert [check["name"] for check in checks if not check["ok"]] == failed
    assert {"packing", "sampling", "gradients"} < {check["name"] for check in checks}


def test_a_models_own_rounding_does_not_stop_a_run_on_vllm(pretrained):
    overrides = "algorithm.name=grpo", "model.dtype=bfloat16", "rollout.max_new_tokens=24"
    config = kit.settings(pretrained(PYTHIA), *overrides, "rollout.engine=vllm")
    learner = kit.learner(config)
    with closing(learner.engine):
        rows = learner.policy.base.tokenizer(list(SENTENCES))["input_ids"]
        samples = [kit.sample(row[:3], row[3:]) for row in rows]
        check_vllm_gap(learner.runner, samples, gap=0.3)
        with pytest.raises(RunError, match="another base"):
            check_vllm_gap(learner.runner, samples, gap=3.0)
