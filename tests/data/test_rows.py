import json

import pandas as pd
import pytest

import ray_rlhf
from ray_rlhf import DataSource, InputError
from ray_rlhf.data.rows import given_rows, read_rows
from tests import kit


def values(path, splits=("train",), **source):
    return [row.values for row in read_rows(DataSource(path=str(path), **source), splits)]


def test_a_glob_is_read_in_order(tmp_path):
    for name in "ba":
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"prompt": name}))
    assert values(tmp_path / "*.jsonl") == [{"prompt": "a"}, {"prompt": "b"}]


def test_a_folder_gives_the_split_that_its_files_are_named_for(tmp_path):
    for name in ("train-0.jsonl", "train-1.jsonl", "test.jsonl", "README.md", ".train.jsonl"):
        (tmp_path / name).write_text(json.dumps({"prompt": name}))
    assert values(tmp_path) == [{"prompt": "train-0.jsonl"}, {"prompt": "train-1.jsonl"}]
    assert values(tmp_path, ("validation", "test")) == [{"prompt": "test.jsonl"}]
    with pytest.raises(InputError, match="no file with 'dev' in its name"):
        values(tmp_path, split="dev")


def test_a_folders_test_file_is_never_trained_on(tmp_path):
    for name in ("chats.jsonl", "test.jsonl"):
        (tmp_path / name).write_text(json.dumps({"prompt": name}))
    assert values(tmp_path) == [{"prompt": "chats.jsonl"}]
    assert values(tmp_path, ("validation", "test")) == [{"prompt": "test.jsonl"}]
    assert read_rows(DataSource(path=str(tmp_path)), ("train",)).skipped == ["test.jsonl"]


def test_a_data_set_structured_as_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "set"
    for subset in ("main", "other"):
        (folder / subset).mkdir(parents=True)
        for split in ("train", "test"):
            (folder / subset / f"{split}.jsonl").write_text(json.dumps({"prompt": subset + split}))
    (folder / "README.md").write_text(
        "---\nconfigs:\n- {config_name: main, data_dir: main}\n"
        "- {config_name: other, data_dir: other}\n---\n"
    )
    assert values(folder, subset="main") == [{"prompt": "maintrain"}]
    assert values(folder, ("validation", "test"), subset="other") == [{"prompt": "othertest"}]
    assert values(folder, subset="main", split="test") == [{"prompt": "maintest"}]
    with pytest.raises(InputError, match="cannot load the data"):
        values(folder)


def test_a_data_frame_gives_its_rows_with_plain_values(tmp_path):
    rows = [
        {"prompt": kit.chat("a"), "answer": "4", "n": 1, "tags": [["x"], ["y", "z"]]},
        {"prompt": kit.chat("b", "c", "d"), "answer": None, "n": 2, "tags": None},
    ]
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    for frame in pd.DataFrame(rows, index=[7, 7]), pd.read_parquet(tmp_path / "a.parquet"):
        assert json.dumps([row.values for row in given_rows(frame, "data")]) == json.dumps(rows)
    with pytest.raises(InputError, match="data: two columns are named 'prompt'"):
        given_rows(pd.DataFrame([["a", "b"]], columns=["prompt", "prompt"]), "data")


def test_a_run_takes_data_frames(project):
    train, held_out = (pd.DataFrame({"prompt": texts}) for texts in (kit.PROMPTS, ["when"]))
    given = ["cluster.inline=true", "train.steps=1", "train.log_samples=16"]
    run = ray_rlhf.train("tiny.yaml", given, data=train, eval_data=held_out)
    for name, frame in ("samples", train), ("eval_samples", held_out):
        assert {line["prompt"] for line in kit.json_lines(run / f"{name}.jsonl")} == {*frame.prompt}
    with pytest.raises(InputError, match="one column of the DataFrame"):
        ray_rlhf.generate(run, train)
