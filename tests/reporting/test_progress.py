from ray_rlhf.core.records import LoggedSample, StepResult
from ray_rlhf.reporting.progress import progress_display, sample_lines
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


def test_printed_samples_are_short_and_stay_text():
    example = LoggedSample(
        "a" * 999 + "\nwhy?", "\x1b]0;x\x07\r\x9b" + "b" * 9999, [], [], 0.0, 0.5
    )
    (shown,) = sample_lines(StepResult(3, {}, [example] * 2, []), 1)
    head, prompt, response = shown.split("\n")
    assert head == "sample at step 3, reward 0.5" and prompt.endswith("a why?")
    assert response.isprintable() and "\\x1b]0;x\\x07 \\x9b" in response and len(shown) < 1300
