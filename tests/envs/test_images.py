"""Episodes whose prompts have images, against plain transformers."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from ray_rlhf.cluster.inline import InlineWorkers
from ray_rlhf.core.errors import InputError
from ray_rlhf.data.items import Item
from ray_rlhf.data.prompts import PromptEncoder
from ray_rlhf.data.row_counts import RowCounts
from ray_rlhf.driver.rollouts import Draw, Rollouts, check_episodes
from ray_rlhf.envs.images import with_images
from ray_rlhf.models.loading.saving import save_result
from ray_rlhf.planning.plan import encoder_of
from ray_rlhf.text.image_marks import mark
from tests import kit, plain_images, tiny_vision
from tests.tiny_vision import image

A, B, OTHER = image(0), image(1), image(2)
MILD = {"initializer_range": 0.1}  # at 0.2, the rounding of plain float32 alone nears 1e-4
ITEMS = [Item("", f"what is {mark(own)} this", images=(own,)) for own in (A, B)]


def play(name, *overrides, group=2, padded=False):
    """One batch of samples, and the policy. Its adapter is saved as `adapter`."""
    given = "cluster.inline=true", "model.num_layers_unfrozen=2", "rollout.max_new_tokens=4"
    config = kit.settings(name, *given, "algorithm.name=grpo", *overrides)
    kit.disturb(policy := kit.policy(config))
    save_result(policy, Path("adapter"))
    if padded:
        policy.backbone.packs = lambda length: False
    encode = PromptEncoder(config, encoder_of(policy.base, config))
    draw = Draw([encode(item, RowCounts()) for item in ITEMS], group, 0, 1, (0,), 1.0)
    with closing(InlineWorkers.of_model(config, policy)) as workers:
        samples = Rollouts(config, workers).sample(draw).samples
    check_episodes(samples)
    assert not any(sample.response.failed for sample in samples)
    return samples, policy


def assert_agreement(name, samples, policy):
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    expected = plain_images.logprobs(*tiny_vision.plain(name, "adapter"), sequences)
    kit.assert_close(kit.sampled_logprobs(samples), expected)
    kit.assert_close(policy(sequences, as_sampled=True).logprobs, expected)


def prompt_ids(name, text, images):
    processor = tiny_vision.plain_processor(name)
    before, after = ({"type": "text", "text": piece} for piece in text.split("<image>"))
    turn = {"role": "user", "content": [before, {"type": "image"}, after]}
    rendered = processor.apply_chat_template([turn], add_generation_prompt=True)
    return tiny_vision.plain_inputs(processor, rendered, images)["input_ids"][0].tolist()


@pytest.mark.parametrize(
    ("architecture", "reset", "shown", "padded"),
    [
        ("qwen3_5", None, "what is <image> this number", False),
        ("gemma3", "now {}", "now what is <image> this", True),
    ],
)
def test_an_environment_keeps_the_rows_images(project, architecture, reset, shown, padded):
    name = tiny_vision.vision_model(project / "model", architecture, **MILD)
    env = {"path": "user_code.py:Rewording", "args": {"text": reset}}
    env = json.dumps(env if reset else {"path": "user_code.py:Vowels"})
    samples, policy = play(name, f"env={env}", padded=padded)
    for sample, own in zip(samples, (A, A, B, B), strict=True):
        assert sample.prompt.text.startswith(shown) and len(sample.response.spans) > 1
        assert sample.prompt.ids == prompt_ids(name, sample.prompt.text, [own])
        assert sample.tokens.images == (own,) and sample.response.fast_path != padded
    assert_agreement(name, samples, policy)


def test_a_prompt_from_reset_gets_the_images_at_its_markers_or_else_first():
    a, b = mark(A), mark(B)
    assert with_images(kit.chat("new", "<image>"), (A, B)) == kit.chat(f"{a}{b}new", "<image>")
    marked = kit.chat("<image> is", "no", "or <image>")
    assert with_images(marked, (A, B)) == kit.chat(f"{a} is", "no", f"or {b}")
    with pytest.raises(InputError, match="images, 1, is not that of the <image> markers, 2"):
        with_images(marked, (A,))


def test_an_agents_call_extends_another_only_with_the_same_images(project):
    name = tiny_vision.vision_model(project / "model", "qwen3_5", **MILD)
    env = {"agent": "agents.py:looking", "args": {"other": plain_images.part(OTHER)}}
    samples, policy = play(name, f"env={json.dumps(env)}", group=1)
    for sample, own in zip(samples, (A, B), strict=True):
        found = [(sequence.images, len(sequence.spans)) for sequence in sample.sequences]
        assert found == [((own,), 2), ((own, OTHER), 2), ((own,), 1), ((OTHER,), 1)]
        assert sample.prompt.images == (own,)
        first, _, branch, _ = sample.sequences
        assert list(first.prompt) == prompt_ids(name, "what is <image> this", [own])
        assert list(branch.prompt) == first.ids[: first.spans[1][0]]
        assert "\\ue000" not in json.dumps(sample.response.episode.messages)
    assert_agreement(name, samples, policy)
