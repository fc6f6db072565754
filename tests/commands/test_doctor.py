import json

import pytest

from ray_rlhf.commands.doctor import checks, speed
from ray_rlhf.rollout import stacked_lora
from tests import faults, kit, tiny
from tests.cuda import simulated_cuda


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    small = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    monkeypatch.setattr(speed, "SHAPES", dict.fromkeys(speed.SHAPES, speed.SHAPES["20M"] | small))
    monkeypatch.setattr(speed, "_ROWS", 8)
    monkeypatch.setattr(speed, "_TOKENS", 4)
    monkeypatch.setattr(checks, "_PROMPTS", [[*range(10, 40)], [5, 6], [7]])


@pytest.mark.long
def test_every_check_passes_here():
    found = json.loads(kit.command("doctor", "--json").stdout)
    assert len(found["checks"]) > 10 and all(check["ok"] is True for check in found["checks"])
    assert len(found["speed"]) == 3 and min(found["speed"].values()) > 0
    assert found["machine"]["device"].startswith("CPU")
    names = {check["name"] for check in found["checks"]}
    assert {"gradients on a mixture in nf4", "an update by two ranks"} < names


def test_on_a_device_a_wrong_sampler_fails_its_checks_and_no_others(monkeypatch):
    def some(*arguments, every=checks.for_this_device):
        return {name: one for name, one in every(*arguments).items() if name.endswith(wanted)}

    wanted = "bfloat16 with CUDA graphs", "gradients in bfloat16", "DeepSpeed"
    monkeypatch.setattr(checks, "for_this_device", some)
    monkeypatch.setattr(stacked_lora.StackedLora, "load", lambda *_: None)
    with simulated_cuda():
        lines = kit.command("doctor", status=1).stdout.splitlines()
    assert "simulated" in lines[0]
    assert [line.split()[0] for line in lines[1:5]] == ["FAILED", "ok", "ok", "ok"], lines


@pytest.mark.long
def test_on_a_device_float16_and_the_compiled_blocks_are_checked(monkeypatch):
    def some(*arguments, every=checks.for_this_device):
        return {name: one for name, one in every(*arguments).items() if name.endswith(wanted)}

    wanted = " float16", "torch.compile"
    monkeypatch.setattr(checks, "for_this_device", some)
    with simulated_cuda() as device:
        found = json.loads(kit.command("doctor", "--json").stdout)
    assert len(found["checks"]) == 5 and device.compilations >= 2


def checked(model, *options, status=0):
    found = json.loads(kit.command("doctor", model, *options, "--json", status=status).stdout)
    return {check["name"]: check for check in found["checks"]}


@pytest.mark.parametrize(
    ("architecture", "dtype", "packing"),
    [("mixtral", "bfloat16", "used"), ("t5", "float32", "as it is an encoder-decoder")],
)
def test_a_sound_checkpoint_passes_and_its_paths_are_named(tmp_path, architecture, dtype, packing):
    found = checked(tiny.language_model(tmp_path, architecture), "--dtype", dtype)
    assert packing in found["packing"]["detail"] and dtype in found["the model"]["detail"]
    assert {"sampling", "the learner", "gradients"} < found.keys()


def test_a_checkpoint_fails_where_the_sampler_is_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr(stacked_lora.StackedLora, "load", lambda *_: None)
    found = checked(tiny.language_model(tmp_path, "llama"), "--dtype", "float32", status=1)
    assert not found["sampling"]["ok"] and found["the learner"]["ok"]


def test_a_checkpoint_fails_where_our_kernel_costs_it_a_fast_path(tmp_path, monkeypatch):
    faults.wrong_scale_in_16_bits(monkeypatch)
    found = checked(tiny.language_model(tmp_path, "llama"), "--dtype", "bfloat16", status=1)
    assert [name for name, check in found.items() if not check["ok"]] == ["packing"]


def test_bad_arguments_are_refused(tmp_path):
    assert "need a MODEL" in kit.command("doctor", "--dtype", "float32", status=2).output
    assert tmp_path.name in kit.command("doctor", tmp_path, status=2).output
