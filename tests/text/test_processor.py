import base64

import pytest
import torch

from ray_rlhf.config.data import DataSettings
from ray_rlhf.config.model import ModelSettings
from ray_rlhf.core.errors import InputError
from ray_rlhf.text.conversation import normalize_with_images
from ray_rlhf.text.image_marks import readable
from ray_rlhf.text.processor import load_processor
from ray_rlhf.text.template import ChatTemplate
from tests import tiny, tiny_vision


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize("architecture", tiny_vision.ARCHITECTURES)
def test_openai_messages_get_the_checkpoints_own_tokens_and_pixels(tmp_path, architecture):
    name = tiny_vision.vision_model(tmp_path, architecture)
    given = [tiny_vision.image(0), tiny_vision.image(1, (20, 60))]
    urls = [f"data:image/png;base64,{base64.b64encode(one.read()).decode()}" for one in given]
    parts = [url_part(urls[0]), {"type": "text", "text": "or\n"}, url_part(urls[1])]
    messages, images = normalize_with_images([{"role": "user", "content": parts}])
    assert list(images) == given and readable(messages)[0]["content"] == "<image>or\n<image>"

    processor = load_processor(ModelSettings(name=name))
    text = ChatTemplate(processor.tokenizer, DataSettings()).render(messages)
    model, plain = tiny_vision.plain(name)
    parts[0] = parts[2] = {"type": "image"}
    assert text == plain.apply_chat_template([{"role": "user", "content": parts}])
    theirs, ours = tiny_vision.plain_inputs(plain, text, given), processor.inputs(text, images)
    assert ours.keys() == theirs.keys() and all(ours[key].equal(theirs[key]) for key in ours)
    assert processor.ids(text, images) == theirs["input_ids"][0].tolist()

    other = processor.inputs(text, [tiny_vision.image(2), given[1]])
    with torch.no_grad():
        assert (model(**ours).logits - model(**other).logits)[0, -1].abs().max() > 0.02


def test_options_reach_the_image_processor(tmp_path):
    def placeholders(name, **options):
        processor = load_processor(ModelSettings(name=name, processor=options))
        return processor.expansion(tiny_vision.image(0, (64, 64))).count(processor.marker)

    tiled = tiny_vision.vision_model(tmp_path / "a", "idefics3")
    assert (placeholders(tiled), placeholders(tiled, do_image_splitting=False)) == (20, 4)
    qwen = tiny_vision.vision_model(tmp_path / "b", "qwen3_vl")
    assert (placeholders(qwen), placeholders(qwen, max_pixels=24 * 24)) == (16, 9)
    with pytest.raises(InputError, match="did you mean 'do_image_splitting'"):
        placeholders(tiled, do_image_spliting=False)
    with pytest.raises(InputError, match=r"model\.processor"):
        placeholders(tiled, size="large")


def test_a_text_model_and_a_url_are_refused(tmp_path):
    with pytest.raises(InputError, match="takes only text"):
        load_processor(ModelSettings(name=tiny.language_model(tmp_path, "llama")))
    for url in ("http://127.0.0.1:9/a.png", str(tmp_path / "config.json")):
        with pytest.raises(InputError, match="no URL is fetched"):
            normalize_with_images([{"role": "user", "content": [url_part(url)]}])
