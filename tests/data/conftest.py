from itertools import count

import pytest

from ray_rlhf.data.encoding import Encoder
from ray_rlhf.data.sets import encode_sets
from ray_rlhf.data.split import split_rows
from tests import kit, tiny


@pytest.fixture
def build(tmp_path):
    """Rows, or the name of a file, as the sets that a run of `method` would get."""
    numbers = count()

    def build(rows, method="sft", tokenizer=None, seq2seq=False, context=None, **data):
        if not isinstance(rows, list):
            rows, data["train"] = None, str(rows)
        config = kit.settings(algorithm={"name": method}, data=data)
        split = split_rows(config, rows)
        encoder = Encoder(tokenizer or tiny.chat_tokenizer(), config.data, seq2seq, context)
        spool = tmp_path / f".tokens{next(numbers)}"
        return encode_sets(config, encoder, split.train(), split.eval, spool)

    return build


@pytest.fixture
def taught(build):
    """The text of a row's sequences, with «marks» around the tokens that the loss falls on."""

    def taught(row, method="sft", tokenizer=None, **options):
        tokenizer = tokenizer or tiny.chat_tokenizer()
        lessons = build([row], method, tokenizer, **options).train
        return [kit.marked(tokenizer, one) for lesson in lessons for one in lesson.sequences]

    return taught
