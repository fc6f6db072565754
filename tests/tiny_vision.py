"""Tiny random models that read images, saved with their processors as a hub would hold them."""

import io
import json
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers as hf

from ray_rlhf.core.images import Image
from tests import tiny

ARCHITECTURES = ("qwen3_vl", "qwen3_5", "gemma3", "llava", "idefics3")
_WORDS = 300  # the special tokens for images follow these, within `tiny.VOCABULARY`
_TEXT = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=4, initializer_range=0.2)
_TEXT |= dict(num_attention_heads=4, num_key_value_heads=2, head_dim=8, max_position_embeddings=512)
_TEXT |= dict(vocab_size=tiny.VOCABULARY)
_TEXT |= dict(eos_token_id=tiny.END, bos_token_id=tiny.START, pad_token_id=tiny.PAD)
_TOWER = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
_TOWER |= dict(image_size=16, patch_size=4)
_SQUARE = dict(height=16, width=16)


def _template(image):
    """Like `tiny.CHAT`. It writes `image` for a part of that type."""
    return (
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ " + json.dumps(image) + " if part.type == 'image' else part.text }}"
        "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]\n{% endif %}"
    )


def _tokenizer(image, others=(), **named):
    """The `named` special tokens become its attributes."""
    tokenizer = tiny.tokenizer(
        size=_WORDS, chat_template=_template(image), pad_token="<pad>", extra_special_tokens=named
    )
    tokenizer.add_tokens(list(others), special_tokens=True)
    return tokenizer


def _qwen(text, tower):
    """An image has from 4 to 16 placeholders, by its size and shape."""
    tokenizer = _tokenizer(
        "<|vision_start|><|image_pad|><|vision_end|>",
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
    )
    rope = dict(rope_type="default", rope_theta=100.0, mrope_section=[2, 1, 1])
    rope |= dict(mrope_interleaved=True, partial_rotary_factor=1.0)
    tower |= dict(hidden_size=16, intermediate_size=24, num_heads=2, out_hidden_size=32)
    tower |= dict(patch_size=4, num_position_embeddings=16, initializer_range=0.2)
    names = (f"{name}_token_id" for name in ("image", "video", "vision_start", "vision_end"))
    config = dict(text_config=_TEXT | text | dict(rope_parameters=rope), vision_config=tower)
    config |= {name: getattr(tokenizer, name) for name in names}
    images = dict(patch_size=4, size=dict(shortest_edge=16 * 16, longest_edge=32 * 32))
    return config, tokenizer, ("Qwen2VL", images), ("Qwen3VL", {})


def _qwen3_vl():
    return _qwen({}, dict(depth=3, deepstack_visual_indexes=[0, 1]))


def _qwen3_5():
    text = dict(layer_types=["linear_attention", "full_attention"] * 2)
    text |= dict(linear_key_head_dim=8, linear_value_head_dim=8)
    return _qwen(text | dict(linear_num_key_heads=2, linear_num_value_heads=4), dict(depth=2))


def _gemma3():
    """An image's 4 placeholders attend to each other in both directions."""
    tokenizer = _tokenizer(
        "<start_of_image>",
        image_token="<image_soft_token>",
        boi_token="<start_of_image>",
        eoi_token="<end_of_image>",
    )
    text = dict(layer_types=["sliding_attention", "full_attention"] * 2, sliding_window=6)
    config = dict(text_config=_TEXT | text | dict(query_pre_attn_scalar=8), vision_config=_TOWER)
    config |= dict(mm_tokens_per_image=4, initializer_range=0.2)
    for name in ("image", "boi", "eoi"):
        config[f"{name}_token_index"] = getattr(tokenizer, f"{name}_token_id")
    return config, tokenizer, ("Gemma3", dict(size=_SQUARE)), ("Gemma3", dict(image_seq_length=4))


def _llava():
    """An image has 4 placeholders."""
    tokenizer = _tokenizer("<image>\n", image_token="<image>")
    config = dict(
        text_config=_TEXT | dict(model_type="llama"),
        vision_config=_TOWER | dict(model_type="clip_vision_model", patch_size=8),
        image_token_index=tokenizer.image_token_id,
        image_seq_length=4,
    )
    images = dict(size=dict(shortest_edge=16), crop_size=_SQUARE)
    own = dict(patch_size=8, vision_feature_select_strategy="default")
    return config, tokenizer, ("CLIP", images), ("Llava", own | {"num_additional_image_tokens": 1})


def _idefics3():
    """An image is split into up to 4 tiles and an overview, of 4 placeholders each."""
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    others = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *tiles]
    tokenizer = _tokenizer("<image>", others)
    config = dict(
        text_config=_TEXT | dict(model_type="llama"),
        vision_config=_TOWER | dict(initializer_range=0.2),
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tiny.PAD,
    )
    images = dict(size=dict(longest_edge=32), max_image_size=dict(longest_edge=16))
    return config, tokenizer, ("Idefics3", images), ("Idefics3", dict(image_seq_len=4))


_BUILDERS = dict(zip(ARCHITECTURES, (_qwen3_vl, _qwen3_5, _gemma3, _llava, _idefics3), strict=True))


def vision_model(folder, architecture, edit=None, **changes):
    """`changes` are to the text model's config."""
    settings, tokenizer, (images, options), (processor, own) = _BUILDERS[architecture]()
    settings["text_config"] = settings["text_config"] | changes
    settings["vision_config"] = dict(settings["vision_config"])
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(architecture, **settings)
    model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.1)
            elif "projector" in name and parameter.ndim == 2:  # Gemma 3's starts at zero
                parameter.normal_(std=0.2)
        if edit:
            edit(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    named = {"processor_class": f"{processor}Processor"}
    options = options | {"image_processor_type": f"{images}ImageProcessor"}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(options | named))
    Path(folder, "processor_config.json").write_text(json.dumps(own | named))
    return str(folder)


def picture(seed, size=(32, 24)):
    """Random blocks of colour, as a PIL image of this width and height."""
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return PIL.Image.fromarray(blocks).resize(size, PIL.Image.Resampling.NEAREST)


def image(seed, size=(32, 24)):
    """The same as a PNG file, in our record."""
    picture(seed, size).save(file := io.BytesIO(), "PNG")
    return Image.from_bytes(file.getvalue())


def plain_processor(name, **options):
    """As transformers loads it, with none of our code, but without its part for video."""
    kind = hf.PROCESSOR_MAPPING[type(hf.AutoConfig.from_pretrained(name))]
    if "video_processor" in kind.get_attributes():
        only = classmethod(lambda cls: ["image_processor", "tokenizer"])
        kind = type(kind.__name__, (kind,), {"get_attributes": only})
    return kind.from_pretrained(name, backend="pil", **options)


def plain(name, adapter=None):
    """The model and its processor."""
    return tiny.plain(name, adapter), plain_processor(name)


def plain_inputs(processor, text, images):
    """For a rendered prompt, and PIL images or our records."""
    pictures = [one.open() if isinstance(one, Image) else one for one in images]
    given = {"images": [pictures]} if pictures else {}
    return processor(text=[text], add_special_tokens=False, return_tensors="pt", **given)
