import hashlib
import subprocess
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from ray_rlhf.config.user_code import import_callable
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.fingerprint import fingerprint, weights_fingerprint
from ray_rlhf.store.user_code import code_fingerprints, code_frozen, value_fingerprint

SCRIPT = """
import functools, re
from ray_rlhf.store.user_code import value_fingerprint
WORDS, PATTERN = {"a", "b", "c", "d"}, re.compile("x")
@functools.cache
def helper(text): return text in {"e", "f", "g"} and PATTERN.match(text)
class Reward:
    def __call__(self, responses): return [helper(text) or text in WORDS for text in responses]
print(value_fingerprint(Reward()))
"""


def test_a_files_is_its_sha256(tmp_path):
    (path := tmp_path / "file").write_bytes(b"bc")
    assert fingerprint([b"a", path]) == hashlib.sha256(b"abc").hexdigest()


def test_that_of_weights_notices_any_tensor_and_not_the_sharding(tmp_path):
    def of(*shards):
        files = [tmp_path / f"{number}.safetensors" for number in range(len(shards))]
        for shard, file in zip(shards, files, strict=True):
            save_file(shard, file)
        return weights_fingerprint(files)

    tensors = {"a": torch.zeros(200, 200), "b": torch.zeros(3), "c": torch.zeros(200, 200)}
    assert of(tensors) == of(*({name: tensors[name]} for name in "cab"))
    changed = {of(tensors | {name: tensor + 1}) for name, tensor in tensors.items()}
    assert len(changed | {of(tensors), of(tensors | {"b": torch.zeros(1, 3)})}) == 5
    for damaged in b"", b"\xff" * 20, b"\2" + bytes(7) + b"[]":
        (file := tmp_path / "damaged.safetensors").write_bytes(damaged)
        assert weights_fingerprint([file]) != of(tensors)


def test_an_objects_is_the_same_in_every_process_until_its_code_or_its_values_change():
    def of(script):
        return subprocess.check_output([sys.executable, "-c", script], text=True)

    assert of(SCRIPT) == of(f"steps = 3  # elsewhere in the script\n{SCRIPT}")
    assert of(SCRIPT) != of(SCRIPT.replace('compile("x")', 'compile("y")'))

    def scaled(by):
        return lambda responses: [by * len(text) for text in responses]

    rewards = scaled(1), scaled(2), partial(scaled, 1), partial(scaled, 2), lambda responses: []
    assert len(set(map(value_fingerprint, rewards))) == 5
    assert value_fingerprint(scaled(1)) == value_fingerprint(scaled(1))


def test_code_is_read_anew_for_each_run_and_never_within_one(tmp_path):
    (tmp_path / "reward.py").write_text("import os, torch\nfrom amounts import one\n")
    (tmp_path / "unused.py").write_text("")
    path = f"{tmp_path}/reward.py:one"
    for amount in 1, 2:
        (tmp_path / "amounts.py").write_text(f"def one(): return {amount}")
        with code_frozen():
            assert code_fingerprints(path, None).keys() == {"reward.py", "amounts.py"}
            (tmp_path / "amounts.py").unlink()
            assert import_callable(path)() == amount


def test_two_modules_of_one_name_are_refused(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "reward.py").write_text("from shared_name import f")
        (tmp_path / folder / "shared_name.py").write_text(f"def f(): return {folder!r}")
    assert [import_callable(f"{tmp_path}/{name}/reward.py:f")() for name in "ab"] == ["a", "b"]
    with code_frozen(), pytest.raises(InputError, match="both imported as shared_name"):
        for name in "ab":
            import_callable(f"{tmp_path}/{name}/reward.py:f")
