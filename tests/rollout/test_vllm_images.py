"""Images with `rollout.engine: vllm`, against the stand-in."""

import json
import random
from contextlib import closing

import pytest
import transformers as hf

from ray_rlhf import RunError
from ray_rlhf.config.model import ModelSettings
from ray_rlhf.core.images import Image
from ray_rlhf.core.records import Prompt, Sample, Weights
from ray_rlhf.rollout.protocol import in_chunks
from ray_rlhf.rollout.vllm.images import ImagePrompts
from ray_rlhf.text.processor import load_processor
from tests import kit, plain_images, tiny_vision
from tests.rollout.stand_in import serving
from tests.tiny_vision import image, picture

TURNED = Image.from_bytes(plain_images.sideways(picture(3, (16, 32))))
ROWS = [(image(0),), (image(1),), (), (TURNED, image(0))]
WHOLE = "model.processor={do_image_splitting: false}"


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return tiny_vision.vision_model(tmp_path_factory.mktemp("idefics3"), "idefics3")


def draw(sampler, config, rows=ROWS):
    processor = load_processor(config.model)
    ids = [processor.ids("what" + " <image> is" * len(own), own) for own in rows]
    request = kit.request(sampler, ids, images=rows if any(rows) else None)
    (finished,) = in_chunks(sampler, request, len(rows))
    return [
        Sample(Prompt("", ids[n], images=rows[n]), finished.responses[n]) for n in range(len(rows))
    ]


def test_a_started_server_gets_its_tower_with_the_first_image(name):
    with serving(name) as server:
        server.processor = tiny_vision.plain_processor(name, do_image_splitting=False)
        config = kit.settings(name, *server.started, WHOLE, "rollout.max_new_tokens=4")
        kit.disturb(policy := kit.policy(config))
        with closing(kit.sampler(config)) as sampler:
            sampler.load(Weights(1, policy.export_weights()))
            samples = [one for rows in ([()], ROWS, [()]) for one in draw(sampler, config, rows)]
    expected = policy(kit.tokens(samples), as_sampled=True).logprobs
    kit.assert_close(kit.sampled_logprobs(samples), expected)
    without, words = (start["words"] for start in server.starts)
    assert "--language-model-only" in without and "--language-model-only" not in words
    options = json.loads(words[words.index("--mm-processor-kwargs") + 1])
    assert "--enable-scale-out" in words and options["do_image_splitting"] is False


@pytest.mark.parametrize(("takes_images", "cause"), [(False, "403"), (True, "other tokens")])
def test_a_joined_server_that_would_see_another_prompt_is_refused(name, takes_images, cause):
    with serving(name) as server:
        server.processor = takes_images and tiny_vision.plain_processor(name)
        config = kit.settings(name, *server.joined, WHOLE, "rollout.max_new_tokens=1")
        with closing(kit.sampler(config)) as sampler:
            sampler.load(Weights(1, kit.policy(config).export_weights()))
            with pytest.raises(RunError, match=f"{cause}.*--enable-scale-out.*do_image_splitting"):
                draw(sampler, config, ROWS[:1])


@pytest.mark.parametrize("architecture", ["gemma3", "idefics3", "qwen3_vl", "llava"])
def test_the_server_is_sent_the_prompt_with_one_marker_for_each_image(tmp_path, architecture):
    name = tiny_vision.vision_model(tmp_path, architecture)
    if architecture == "gemma3":  # as in the real one, the line breaks around an image merge
        tokenizer = hf.AutoTokenizer.from_pretrained(name)
        tokenizer.add_tokens(["\n" * count for count in range(2, 9)])
        tokenizer.save_pretrained(name)
    prompts, rng = ImagePrompts(ModelSettings(name=name)), random.Random(0)
    processor, images = prompts.processor, [image(0), image(1, (16, 48))]
    for _ in range(30):
        shown = tuple(rng.choices(images, k=rng.randint(1, 3)))
        texts = rng.choices(["", "\n", "\n\n", "the sea", "so\n", "\nwhat"], k=len(shown) + 1)
        text = processor.marker.join(texts)
        sent = prompts(processor.ids(text, shown), shown).ids
        assert sent == processor.tokenizer.encode(text, add_special_tokens=False)
