import pytest
import torch
import transformers as hf

import ray_rlhf
from tests import kit, tiny_vision

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.long
def test_smolvlms_logprobs_equal_plain_transformers_for_one_text_and_two_images(
    pretrained, tmp_path
):
    folder, options = pretrained(SMOLVLM), {"do_image_splitting": False}
    pictures = [tiny_vision.picture(seed, (200, 150)) for seed in (0, 1)]
    settings = {
        "model": {
            "name": folder,
            "dtype": "float32",
            "processor": options,
            "num_layers_unfrozen": 2,
        },
        "rollout": {"max_new_tokens": 6},
        "cluster": {"inline": True},
        "output_dir": str(tmp_path / "run"),
    }
    with ray_rlhf.Trainer(settings) as trainer:
        rows = [{"prompt": "What is this?", "image": picture} for picture in pictures]
        samples = trainer.sample(rows, n=1)
        learned = trainer.logprobs(samples)

    model = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = tiny_vision.plain_processor(folder, **options)
    parts = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    text = processor.apply_chat_template(kit.chat(parts), add_generation_prompt=True)
    for sample, logprobs, picture in zip(samples, learned, pictures, strict=True):
        inputs = tiny_vision.plain_inputs(processor, text, [picture])
        assert inputs.input_ids[0].tolist() == sample.prompt_ids == samples[0].prompt_ids
        ids = torch.tensor([sample.prompt_ids + sample.response_ids])
        with torch.no_grad():
            logits = model(input_ids=ids, pixel_values=inputs.pixel_values).logits
        start = len(sample.prompt_ids)
        plain = logits[0, start - 1 : -1].log_softmax(1).gather(1, ids[0, start:, None])[:, 0]
        kit.assert_close(plain, sample.logprobs)
        kit.assert_close(plain, logprobs)
