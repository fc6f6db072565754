import json

import pytest

from ray_rlhf import DataSource, InputError
from ray_rlhf.data.rows import read_rows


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
