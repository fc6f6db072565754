import pytest

from ray_rlhf import InputError
from ray_rlhf.config.stages import load_stages

PIPELINE = {
    "output_dir": "/out",
    "model": {"name": "base", "num_layers_unfrozen": 2},
    "data": {"train": {"path": "a/b", "split": "x"}, "eval_fraction": 0.1},
    "train": {"steps": 5, "batch_size": 8},
    "stages": {
        "first": {"algorithm": {"name": "sft"}},
        "second": {
            "model": {"adapter": "first"},
            "algorithm": {"name": "dpo"},
            "data": {"train": {"path": "c/d"}, "eval": "e/f"},
            "train": {"epochs": 2},
        },
    },
}


def test_a_stages_settings_lie_over_the_shared_ones():
    first, second = (stage.config for stage in load_stages(PIPELINE))
    assert (first.output_dir, second.output_dir) == ("/out/first", "/out/second")
    assert (second.model.adapter, second.model.num_layers_unfrozen) == ("/out/first", 2)
    assert (second.train.steps, second.train.epochs, second.train.batch_size) == ("auto", 2, 8)
    assert (second.data.train.split, second.data.eval_fraction) == (None, None)


def test_an_override_holds_for_every_stage_or_for_one():
    stages = load_stages(PIPELINE, ["train.steps=7", "stages.first.seed=3", "output_dir=/other"])
    found = [(one.config.train.steps, one.config.seed, one.config.output_dir) for one in stages]
    assert found == [(7, 3, "/other/first"), (7, 0, "/other/second")]


@pytest.mark.parametrize(
    ("changes", "override", "message"),
    [
        ({}, "stages.frist.seed=1", "did you mean 'first'?"),
        ({}, "stages.second.lora.rnak=1", "stage second: lora: unknown setting"),
        ({}, "model.adapter=second", "stage first: model.adapter is 'second', which is not an"),
        ({}, "stages.first.output_dir=x", "set output_dir for the pipeline"),
        ({"stages": ["first"]}, "seed=0", "should be `name: settings` lines"),
        ({"stages": {"../up": {}}}, "seed=0", "names a folder"),
    ],
)
def test_a_wrong_pipeline_is_named(changes, override, message):
    with pytest.raises(InputError, match=message):
        load_stages(PIPELINE | changes, [override])
