from ray_rlhf.core.records import LoggedSample, StepResult
from ray_rlhf.reporting.progress import progress_display
from ray_rlhf.reporting.terminal import Terminal


def test_a_response_stays_text(capsys):
    metrics = {"eval/reward": 0.5, "eval/stderr": 0.1, "eval/kl": -1e-9}
    example = LoggedSample("[/b]:smile:", "\x1b[2J", [], [], 0.0, None)
    with progress_display(Terminal(), 1, []) as display:
        for _ in range(2):
            display(StepResult(0, metrics, [], [example]))
    shown = capsys.readouterr().out
    assert "[/b]:smile:" in shown and "\\x1b[2J" in shown and "\x1b" not in shown
    assert "reward 0.500 ± 0.100  KL 0.00" in shown
