import random

import pytest
import torch

from ray_rlhf.models.attention import Flat
from ray_rlhf.models.policy import Policy
from ray_rlhf.records import Tokens
from tests import kit, tiny


@pytest.mark.parametrize("seed", range(20))
def test_flat_rows_come_back_whole_and_hold_each_stem_once(seed):
    rng = random.Random(seed)
    stems = [rng.choices(range(2), k=rng.randint(0, 3)) for _ in range(8)]
    rows = [stem + rng.choices(range(2), k=rng.randint(not stem, 4)) for stem in stems]
    flat = Flat(rows, list(map(len, stems)), torch.device("cpu"))
    inputs = flat.inputs()
    for row, places, real in zip(rows, flat.places, flat.mask, strict=True):
        assert inputs["input_ids"][0, places[real]].tolist() == row
        assert inputs["position_ids"][0, places[real]].tolist() == list(range(len(row)))
    repeated = sum(map(len, stems)) - sum(map(len, set(map(tuple, stems))))
    assert flat.ids.numel() == sum(map(len, rows)) - repeated


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("architecture", "reach"), [("gpt2", 99), ("llama", 99), ("opt", 99), ("mistral", 4), ("t5", 0)]
)
def test_a_model_runs_flat_as_far_as_its_attention_is_plainly_causal(
    tmp_path, architecture, reach, dtype
):
    config = kit.settings(tiny.language_model(tmp_path, architecture), f"model.dtype={dtype}")
    backbone = Policy(config, learning=False).backbone
    assert sum(map(backbone.flattens, range(1, 100))) == reach


def test_a_shared_prompt_is_computed_once_and_gets_every_rows_gradient(tmp_path):
    policy = Policy(kit.settings(tiny.language_model(tmp_path, "llama")), learning=True)
    kit.disturb(policy)
    rows = [Tokens([5, 6, 7, *own], [(3, 3 + len(own))]) for own in ([8], [9, 10, 11], [8, 12])]
    seen = []
    policy.branch[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:2]))

    together = policy(rows).logprobs
    alone = torch.cat([policy([row]).logprobs for row in rows])
    assert seen[0] == (1, 3 + 0 + 2 + 1)
    kit.assert_close(together, alone)
    adapter = list(policy.trainable["policy"].values())
    gradients = (torch.autograd.grad(one.sum(), adapter) for one in (together, alone))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
