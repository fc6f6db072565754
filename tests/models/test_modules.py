import re

import pytest
from safetensors.torch import load_file

from ray_rlhf import InputError
from ray_rlhf.models.loading.saving import save_result
from ray_rlhf.models.modules import branch_blocks, target_layers
from tests import kit, tiny


def targeted(architecture, targets, unfrozen=1):
    config = tiny.model_config(architecture)
    model = tiny.auto_class(config).from_config(config)
    return target_layers(branch_blocks(model, unfrozen), targets)


def test_four_of_twelve_blocks_are_eight_to_eleven(tmp_path):
    name = tiny.language_model(tmp_path / "base", "gpt2", num_hidden_layers=12)
    save_result(kit.policy(kit.settings(name, "model.num_layers_unfrozen=4")), tmp_path)
    keys = load_file(tmp_path / "adapter_model.safetensors")
    assert {int(re.search(r"\.h\.(\d+)\.", key)[1]) for key in keys} == {8, 9, 10, 11}


@pytest.mark.parametrize(
    ("architecture", "targets", "expected"),
    [
        ("llama", "attention", "q_proj k_proj v_proj o_proj"),
        ("llama", "mlp", "gate_proj up_proj down_proj"),
        ("llama", ["v_proj", "mlp.up_proj"], "v_proj up_proj"),
        ("gpt2", "all", "c_attn c_proj c_fc c_proj"),
        ("opt", "mlp", "fc1 fc2"),
        ("t5", "attention", "q k v o q k v o"),
        ("t5", "mlp", "wi wo"),
    ],
)
def test_target_groups(architecture, targets, expected):
    names = targeted(architecture, targets)
    assert [name.rpartition(".")[2] for name in names] == expected.split()


def test_seq2seq_adapts_only_the_decoder():
    blocks = {name[:15] for name in targeted("t5", "all", unfrozen=-1)}
    assert blocks == {"decoder.block.0", "decoder.block.1", "decoder.block.2"}


def test_one_target_that_matches_nothing_is_an_error():
    with pytest.raises(InputError, match=r"'proj' matches no linear layer.*q_proj"):
        targeted("llama", ["q_proj", "proj"])
