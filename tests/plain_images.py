"""Log-probs of token ids with images, from plain transformers; and images as clients send them."""

import base64
import io

import PIL.Image
import torch

from ray_rlhf.models.loading.classes import placeholder_ids
from tests import tiny_vision


def data_url(data, kind="png"):
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def part(image):
    return {"type": "image_url", "image_url": {"url": data_url(image.read())}}


def sideways(picture):
    """The bytes of a file that stores the picture turned, as a phone does, and says so in EXIF."""
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    picture.transpose(PIL.Image.Transpose.ROTATE_90).save(file := io.BytesIO(), "PNG", exif=exif)
    return file.getvalue()


def marker(processor):
    return str(getattr(processor, "boi_token", processor.image_token))


@torch.no_grad()
def logits(model, processor, ids, images):
    """At each position. `ids` have the images' placeholders."""
    inputs = dict(tiny_vision.plain_inputs(processor, marker(processor) * len(images), images))
    inputs["input_ids"] = ids = torch.tensor([ids])
    del inputs["attention_mask"]
    for key in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[key] = (ids == model.config.image_token_id).long()
    return model(**inputs).logits[0]


def logprobs(model, processor, sequences):
    """Of the scored tokens of some `Tokens`, where no placeholder can be drawn."""
    found = []
    for sequence in sequences:
        own = logits(model, processor, sequence.ids, sequence.images)[:-1]
        own[:, placeholder_ids(model.config)] = -torch.inf
        ids, mask = torch.tensor(sequence.ids[1:]), torch.tensor(sequence.mask[1:]).bool()
        found.append(own.log_softmax(1).gather(1, ids[:, None])[mask, 0])
    return torch.cat(found)
