import json
import random

import pytest

from ray_rlhf import DataSource, InputError
from ray_rlhf.data.rows import read_rows


def values(path, splits=("train",), **source):
    return [row.values for row in read_rows(DataSource(path=str(path), **source), splits)]


@pytest.mark.parametrize("seed", range(12))
def test_any_text_in_a_file_as_editors_save_it(tmp_path, seed):
    rng = random.Random(seed)
    alphabet = 'ab "\\\n\r\t\u2028\x85é🙂'
    rows = [{"prompt": "".join(rng.choices(alphabet, k=8)), "n": n} for n in range(5)]
    end = rng.choice(["\n", "\r\n", "\r", "\n\n"])
    text = end.join(json.dumps(row, ensure_ascii=False) for row in rows) + rng.choice(["", end])
    (tmp_path / "a.jsonl").write_bytes(text.encode(["utf-8", "utf-8-sig", "utf-16"][seed % 3]))
    assert values(tmp_path / "a.jsonl") == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n \n", "is empty"),
        (b'{"prompt": "a"}\n\n{"prompt": ', "line 3: not JSON"),
        (b'["a"]', "line 1: not a JSON object"),
        ('{"prompt": "é"}'.encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=f"a.jsonl.*{message}"):
        values(tmp_path / "a.jsonl")


def test_a_glob_is_read_in_order(tmp_path):
    for name in "ba":
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"prompt": name}))
    assert values(tmp_path / "*.jsonl") == [{"prompt": "a"}, {"prompt": "b"}]


def test_a_data_set_laid_out_as_on_the_hub(tmp_path, monkeypatch):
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
