import hashlib
import random

import pytest

from ray_rlhf import fingerprint


@pytest.mark.parametrize("size", [0, 7, 8, 9, 16, 17, 40])
def test_it_is_the_sha256_of_a_file_or_of_its_two_ends(tmp_path, monkeypatch, size):
    monkeypatch.setattr(fingerprint, "_CHUNK_BYTES", 8)
    (path := tmp_path / "file").write_bytes(content := random.Random(size).randbytes(size))
    ends = content[:8] + content[8:][-8:]
    assert fingerprint.fingerprint([b"a", path]) == hashlib.sha256(b"a" + content).hexdigest()
    assert fingerprint.fingerprint([path], ends_only=True) == hashlib.sha256(ends).hexdigest()
