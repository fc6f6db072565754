import json

import pytest

from ray_rlhf.commands.doctor import checks, speed
from ray_rlhf.rollout import stacked_lora
from tests import kit
from tests.cuda import simulated_cuda


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    small = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    monkeypatch.setattr(speed, "SHAPES", dict.fromkeys(speed.SHAPES, speed.SHAPES["20M"] | small))
    monkeypatch.setattr(speed, "_ROWS", 8)
    monkeypatch.setattr(speed, "_TOKENS", 4)
    monkeypatch.setattr(checks, "_PROMPTS", [[*range(10, 40)], [5, 6], [7]])


def test_every_check_passes_here():
    found = json.loads(kit.command("doctor", "--json").stdout)
    assert len(found["checks"]) > 10 and all(check["ok"] is True for check in found["checks"])
    assert len(found["speed"]) == 3 and min(found["speed"].values()) > 0
    assert found["machine"]["device"].startswith("CPU")


def test_on_a_device_a_wrong_sampler_fails_its_checks_and_no_others(monkeypatch):
    def some(folder, every=checks.for_this_device):
        return {name: one for name, one in every(folder).items() if name.endswith(wanted)}

    wanted = "bfloat16 with CUDA graphs", "gradients in bfloat16", "DeepSpeed"
    monkeypatch.setattr(checks, "for_this_device", some)
    monkeypatch.setattr(stacked_lora.StackedLora, "load", lambda *_: None)
    with simulated_cuda():
        lines = kit.command("doctor", status=1).stdout.splitlines()
    assert "simulated" in lines[0]
    assert [line.split()[0] for line in lines[1:5]] == ["FAILED", "ok", "ok", "ok"], lines
