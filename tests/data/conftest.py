from itertools import count

import pytest

from ray_rlhf.data.encoding import Encoder
from ray_rlhf.data.split import split_rows
from ray_rlhf.data.tokenized import tokenize_data
from tests import kit, tiny


@pytest.fixture
def build(tmp_path):
    """Rows, or the name of a file, as the sets that a run of `method` would get.

    `more` has overrides of other sections than `data`.
    """
    numbers = count()

    def build(rows, method="sft", tokenizer=None, seq2seq=False, context=None, more=(), **data):
        if not isinstance(rows, list):
            rows, data["train"] = None, str(rows)
        config = kit.settings("none", *more, algorithm={"name": method}, data=data)
        split = split_rows(config, rows)
        encoder = Encoder(tokenizer or tiny.chat_tokenizer(), config.data, seq2seq, context)
        path = tmp_path / f".tokens{next(numbers)}"
        return tokenize_data(config, encoder, split.train(), split.eval, path)

    return build


@pytest.fixture
def supervised(build):
    """The text of a row's sequences, with «marks» around the tokens that the loss falls on."""

    def supervised(row, method="sft", tokenizer=None, **options):
        tokenizer = tokenizer or tiny.chat_tokenizer()
        examples = build([row], method, tokenizer, **options).train
        return [kit.marked(tokenizer, one) for example in examples for one in example.sequences]

    return supervised
