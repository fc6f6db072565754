import json

from tests import kit, tiny


def test_json_gives_each_sequence_with_its_mask(project):
    result = kit.command("data", "offline.yaml", "algorithm.name=dpo", "--json")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(lines) == 8 and "4 rows to train on" in result.stderr
    for line, response in zip(lines, [" good<end>", " was bad<end>"], strict=False):
        assert line["text"] == tiny.tokenizer().decode(line["input_ids"]) == f"the film{response}"
        supervised_turns = [
            token for token, on in zip(line["input_ids"], line["loss_mask"], strict=True) if on
        ]
        assert tiny.tokenizer().decode(supervised_turns) == response
    assert not (project / "runs").exists()


def test_people_see_marks_and_counts_and_text_stays_text(project):
    rows = [{"messages": kit.chat("[red]q\x1b[2J", "a")}, {"messages": kit.chat("q", " "), "x": 1}]
    kit.write_lines(project / "rows.jsonl", rows)
    shown = kit.command(
        "data", "offline.yaml", "data.eval=null", "data.max_dropped=0.5", "model.headers.user=Q: "
    ).stdout
    assert "Q: [red]q\\x1b[2J\n\n### Response:\n⟦a<end>⟧" in shown
    assert "Columns not used: x\n" in shown
    assert "1 dropped, as there is no response; first at" in shown and "line 2" in shown
