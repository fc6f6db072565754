from types import SimpleNamespace

import pytest

from ray_rlhf.config.fields import declaration, has_mark, is_under
from ray_rlhf.config.marks import Effect, Mark
from ray_rlhf.store.record import effect_of


@pytest.mark.parametrize(
    ("name", "effect"),
    [
        ("train.learning_rate", Effect.TRAINING),
        ("eval.every", Effect.EVALUATION),
        ("lora", Effect.TENSORS),
        ("lora.targets.0", Effect.TENSORS),
        ("lora.alpha", Effect.TRAINING),
        ("algorithm.name", Effect.TENSORS),
        ("model.name's config.json", Effect.TENSORS),
        ("model.name's weights", Effect.TRAINING),
        ("rewards.0.path", Effect.TRAINING),
        ("rewards.0.path's helper.py", Effect.CODE),
        ("rewards.(judge).url", Effect.EVALUATION),
        ("callbacks.0.path's stop.py", Effect.NOTHING),
    ],
)
def test_the_names_in_a_stored_record_keep_their_meanings(name, effect):
    assert effect_of(name, SimpleNamespace(online=True)) == effect


def test_a_field_that_is_declared_again_keeps_its_marks():
    assert is_under("rewards.0.timeout", Mark.UNRECORDED)
    assert not is_under("env.timeout", Mark.UNRECORDED)


def test_a_single_item_has_the_marks_of_its_lists_items():
    assert has_mark("env.tools.mcp", Mark.COMMAND) and has_mark("env.tools.3.mcp", Mark.COMMAND)


def test_a_users_own_key_is_not_taken_for_the_setting_of_that_name():
    assert has_mark("rewards.0.path", Mark.CODE)
    assert not has_mark("rewards.0.args.path", Mark.CODE)
    assert not declaration("rewards.0.pth").types
