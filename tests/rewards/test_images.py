import json
from dataclasses import replace

import pytest

from ray_rlhf.config.arguments import with_arguments
from ray_rlhf.config.loading import load_config
from ray_rlhf.core.images import Image
from ray_rlhf.rewards.scorer import Scorer, check_rewards
from tests import kit, services
from tests.tiny_vision import image

IMAGES = [(image(0), image(1, (20, 60))), (image(1, (20, 60)),), ()]


def scores(config):
    plain = kit.sample(prompt="<image>q", text="a", answer=1)
    samples = [replace(plain, prompt=replace(plain.prompt, images=own)) for own in IMAGES]
    check_rewards(config, ["answer"])
    return Scorer(config).score(samples, 1, False).total


def widths(images):
    return [sum(picture.width for picture in own) for own in images]


def first_width(image):
    return [picture.width if picture else 0 for picture in image]


def as_verl(solution_str, images):
    return len(images)


@pytest.mark.parametrize(
    ("function", "wanted"),
    [(widths, [52, 20, 0]), (first_width, [32, 20, 0]), (as_verl, [2, 1, 0])],
)
def test_a_function_that_names_the_images_gets_them(function, wanted):
    assert scores(load_config(with_arguments(kit.settings(), [function], None, None))) == wanted


@pytest.mark.parametrize("ignored", [False, True])
def test_a_server_gets_them_as_data(ignored):
    def answer(asked):
        body = json.loads(asked.body)
        if "messages" not in body:
            found = [
                tuple(Image.from_data_url(url).open() for url in own)
                for own in body.get("images", [()] * 3)
            ]
            assert ignored or found == [tuple(one.open() for one in own) for own in IMAGES]
            return 200, json.dumps({"rewards": list(map(len, found))})
        content = body["messages"][-1]["content"]
        parts = [] if isinstance(content, str) else content[:-1]
        heights = [Image.from_data_url(part["image_url"]["url"]).size[1] for part in parts]
        return services.completion(f"Score: {sum(heights)}")

    with services.serving(answer) as server:
        served = {"url": server.url, "ignore_images": ignored, "retries": 0}
        judge = served | {"type": "judge", "model": "m", "rubric": "r", "max_score": 100}
        assert scores(kit.settings(rewards=[judge])) == ([0] * 3 if ignored else [0.84, 0.6, 0])
        http = served | {"type": "http"}
        assert scores(kit.settings(rewards=[http])) == ([0] * 3 if ignored else [2, 1, 0])
