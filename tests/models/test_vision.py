"""Images in the sampler and the learner, against plain transformers."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.records import Prompt, Sample
from ray_rlhf.models.loading.classes import placeholder_ids
from ray_rlhf.models.loading.saving import save_result
from ray_rlhf.models.vision.tower import Tower
from ray_rlhf.text.processor import load_processor
from tests import kit, tiny_vision
from tests.cuda import simulated_cuda
from tests.tiny_vision import ARCHITECTURES, image

SYSTEM = "a story of the sea is not so long as this one, when we come to think about it"
A, B, TALL = image(0), image(1), image(2, (16, 48))
ROWS = [
    *[(SYSTEM + " {} what is it", (A,))] * 2,
    *[(SYSTEM + " {} what is it", (B,))] * 2,
    (SYSTEM + " {} the film was good", (A,)),
    (SYSTEM + " and two", ()),
    ("{} and {} and", (TALL, A)),
    ("{} and {} and", (TALL, B)),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")

    def build(architecture):
        own = folder / architecture
        return str(own) if own.exists() else tiny_vision.vision_model(own, architecture)

    return build


@pytest.fixture
def encoded(monkeypatch):
    """The keys of the rows' images, as a tower encodes them."""
    keys, usual = [], Tower.encode

    def encode(tower, one):
        keys.extend([one.key] * (one in (A, B, TALL)))
        return usual(tower, one)

    monkeypatch.setattr(Tower, "encode", encode)
    return keys


def draw(config, sampler, source=None, **options):
    processor = load_processor(config.model)
    texts = [text.replace("{}", processor.marker) for text, _ in ROWS]
    images = [own for _, own in ROWS]
    ids = [processor.ids(*pair) for pair in zip(texts, images, strict=True)]
    samples = kit.draw(sampler, source, ids, images=images, **options)
    return [
        Sample(Prompt(text, one.prompt.ids, images=own), one.response)
        for one, text, own in zip(samples, texts, images, strict=True)
    ]


@torch.no_grad()
def plain_logprobs(name, samples, adapter=None, banning=True):
    (model, processor), found = tiny_vision.plain(name, adapter), []
    for one in samples:
        inputs = dict(tiny_vision.plain_inputs(processor, one.prompt.content, one.prompt.images))
        assert inputs["input_ids"][0].tolist() == one.prompt.ids
        response = torch.tensor([one.response.ids])
        inputs["input_ids"] = torch.cat([inputs["input_ids"], response], 1)
        del inputs["attention_mask"]
        for key in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[key] = torch.cat([inputs[key], 0 * response], 1)
        logits = model(**inputs).logits[0, len(one.prompt.ids) - 1 : -1]
        if banning:
            logits[:, placeholder_ids(model.config)] = -torch.inf
        found.append(logits.log_softmax(1).gather(1, response.T)[:, 0])
    return torch.cat(found)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logprobs_equal_plain_transformers_and_each_image_is_encoded_once(
    models, encoded, tmp_path, architecture
):
    name = models(architecture)
    config = kit.settings(name, "model.num_layers_unfrozen=3", "learner.micro_batch_tokens=21")
    policy, sampler = kit.policy(config), kit.sampler(config)
    kit.disturb(policy)
    samples = draw(config, sampler, policy)
    save_result(policy, tmp_path)
    expected = plain_logprobs(name, samples, tmp_path)

    assert all(one.response.fast_path and one.response.trunk for one in samples)
    kit.assert_close(kit.sampled_logprobs(samples), expected)
    kit.assert_close(policy(kit.tokens(samples), as_sampled=True).logprobs, expected)
    assert sorted(encoded) == sorted(one.key for one in (A, B, TALL))

    offline, fresh = kit.tokens(kit.uncached(samples)), kit.policy(config)
    unrestricted = plain_logprobs(name, samples, banning=False)
    kit.assert_close(fresh(offline).logprobs, unrestricted)
    kit.assert_close(fresh(offline, reference=True).logprobs, unrestricted)
    assert len(encoded) == 6


@pytest.mark.parametrize("architecture", ["qwen3_vl", "gemma3"])
def test_padded_rows_have_their_images_too(models, monkeypatch, architecture):
    config = kit.settings(models(architecture))
    sampler = kit.sampler(config)
    monkeypatch.setattr(sampler.backbone, "packs", lambda length: False)
    samples = draw(config, sampler)
    expected = plain_logprobs(models(architecture), samples)

    assert not any(one.response.fast_path for one in samples)
    kit.assert_close(kit.sampled_logprobs(samples), expected)
    kit.assert_close(sampler.policy(kit.tokens(samples), as_sampled=True).logprobs, expected)


@pytest.mark.parametrize(
    ("architecture", "device"), [("qwen3_5", simulated_cuda), ("gemma3", nullcontext)]
)
def test_a_preempted_row_keeps_its_images_and_positions(models, architecture, device):
    sizes = "rollout.max_new_tokens=40", "rollout.kv_cache_tokens=190"
    config = kit.settings(models(architecture), *sizes)
    with device():
        sampler = kit.sampler(config)
        samples = draw(config, sampler)
        learned = sampler.policy(kit.tokens(samples), as_sampled=True).logprobs.cpu()
    expected = plain_logprobs(models(architecture), samples)

    assert any(one.response.preemptions for one in samples)
    kit.assert_close(kit.sampled_logprobs(samples), expected)
    kit.assert_close(learned, expected)


@pytest.mark.parametrize("restriction", ["rollout.top_k=null", "rollout.top_k=3"])
def test_a_placeholder_is_never_sampled_however_likely(models, restriction):
    config = kit.settings(models("qwen3_vl"), restriction)
    sampler = kit.sampler(config)
    banned = placeholder_ids(sampler.policy.model.config)
    bias = torch.zeros(sampler.backbone.vocabulary).index_fill(0, torch.tensor(banned), 12.0)
    sampler.policy.model.lm_head.register_forward_hook(lambda _, args, logits: logits + bias)
    samples = draw(config, sampler)

    assert len(banned) == 2 and not {*banned} & {t for one in samples for t in one.response.ids}
    learned = sampler.policy(kit.tokens(samples), as_sampled=True)
    kit.assert_close(learned.logprobs, kit.sampled_logprobs(samples))
    assert learned.log_mass.max() < -1


def test_ids_that_do_not_match_their_images_are_refused(models):
    config = kit.settings(models("llava"))
    sampler = kit.sampler(config)
    tokens = draw(config, sampler, cache_bytes=0)[-1].tokens
    assert tokens.trunk is None
    with pytest.raises(InputError, match="has 8 placeholder tokens, but its 1 images take 4"):
        sampler.policy([replace(tokens, images=(A,))])
