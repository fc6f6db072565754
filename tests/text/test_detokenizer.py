"""Tokens become the text that their bytes spell, however a tokenizer spells them."""

import random
from itertools import pairwise

import numpy as np
import pytest

from ray_rlhf.config.specs import SamplingParams
from ray_rlhf.data.truncation import shorten
from ray_rlhf.rollout.rows import Row, StopCriteria, last_turn
from ray_rlhf.text.detokenizer import Detokenizer
from tests import kit, tiny

ALPHABET = "ab \né鳕海🐟"


@pytest.fixture(scope="module", params=["byte fallback", "byte level"])
def tokenizer(request):
    make = tiny.byte_fallback_tokenizer if request.param == "byte fallback" else tiny.tokenizer
    return make(chat_template=tiny.CHAT)


def spelled(tokenizer, data):
    """One token for each byte."""
    if "<0x00>" in tokenizer.get_vocab():
        own = {32: "\u2581", 97: "a", 98: "b"}
        return tokenizer.convert_tokens_to_ids([own.get(byte, f"<0x{byte:02X}>") for byte in data])
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    moved = [byte for byte in range(256) if byte not in plain]
    names = [chr(byte if byte in plain else 256 + moved.index(byte)) for byte in data]
    return tokenizer.convert_tokens_to_ids(names)


def written(tokenizer, prompt, ids, stop=()):
    """The response of a sampler whose model writes these tokens."""
    context = spelled(tokenizer, prompt.encode())
    row = Row(0, context, context, np.empty(0), False, len(ids), SamplingParams(stop=stop))
    criteria = StopCriteria([tiny.END], Detokenizer(tokenizer))
    while row.room:
        criteria.append(row, ids[len(row.ids)], 0.0)
    return last_turn(row, criteria)


def test_a_response_is_its_bytes_text_up_to_the_first_stop_string(tokenizer):
    rng = random.Random(0)
    for _ in range(200):
        prompt, stop = ("".join(rng.choices(ALPHABET, k=rng.randint(1, k))) for k in (5, 2))
        # Some characters lack their last byte.
        pieces = [c.encode()[: rng.choice([4, 4, 4, -1])] for c in rng.choices(ALPHABET, k=12)]
        data = b"".join(pieces) + b"a"
        before, found, _ = data.partition(stop.encode())
        response = written(tokenizer, prompt, spelled(tokenizer, data), (stop,))
        assert response.text == before.decode(errors="replace")
        assert (len(response.ids), response.ended) == (len(before + found), bool(found))


def test_the_bytes_of_each_token_join_to_the_text(tokenizer):
    ids = [*spelled(tokenizer, "aé日 a".encode()), tiny.END]
    spell = Detokenizer(tokenizer).token_bytes
    joined = b"".join(spell(token, [last]) for last, token in pairwise(ids))
    assert joined.decode() == "é日 a" + tokenizer.decode([tiny.END])


def test_a_stop_string_with_a_special_token_leaves_nothing_behind(tokenizer):
    ids = [*spelled(tokenizer, "鳕".encode()), tiny.START, *spelled(tokenizer, b"ab\nb")]
    response = written(tokenizer, "a", ids, (f"{tokenizer.bos_token}ab",))
    assert (response.text, response.raw_text, len(response.ids)) == ("鳕", "鳕", 6)


def test_a_prompt_in_bytes_can_open_the_reasoning(tokenizer):
    assert written(tokenizer, "鳕" * 20 + "<think>\n", [tiny.END]).starts_in_reasoning


def test_looking_for_a_stop_string_reads_only_the_last_tokens(tokenizer):
    class Counting(list):
        def __getitem__(self, part):
            read.append(len(found := super().__getitem__(part)))
            return found

    read, ids = [], Counting(spelled(tokenizer, "鳕".encode() * 1000 + "海".encode()))
    assert Detokenizer(tokenizer).stopped(ids, 0, [], ["海"])
    assert 0 < sum(read) < 10


@pytest.mark.parametrize("limit", [10, 11, 12])
def test_a_cut_inside_a_character_loses_only_that_character(tokenizer, limit):
    def length(pieces):
        return len(pieces[0].encode())

    text = "一二三四五六七八九十"
    (end,), (start,) = (shorten(tokenizer, [text], length, limit, left) for left in (True, False))
    assert (start, end) == (text[: limit // 3], text[-(limit // 3) :])
    config = kit.settings("none", "env.tools=[python]", "algorithm.name=grpo")
    start, _, end = (
        kit.episode_codec(config, tokenizer, [tiny.END]).cut(text * 9, 30 + limit).split("\n")
    )
    assert start.startswith("一二三") and end.endswith("八九十") and "\ufffd" not in start + end
