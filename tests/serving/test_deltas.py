"""A streamed call's deltas, against the completion that the same tokens give without streaming."""

import random
import re
from functools import cache

import pytest

from ray_rlhf import DataSettings
from ray_rlhf.config.specs import SamplingParams
from ray_rlhf.envs.codec import EpisodeCodec
from ray_rlhf.rollout.rows import Row, StopCriteria, last_turn, starts_in_reasoning
from ray_rlhf.rollout.uniforms import Uniforms
from ray_rlhf.serving.calls import ModelCall
from ray_rlhf.serving.codec import CallCodec
from ray_rlhf.serving.deltas import DeltaStream
from tests import kit, tiny

CALL = '<tool_call>{"name": "add", "arguments": {"a": "2</think>"}}</tool_call>'
BARE_CALL = '{"name": "add", "parameters": {"a": "2"}}'
TOOLS = {"tools": [{"type": "function", "function": {"name": "add"}}]}
WORDS = ["the film", " was", " ", "\n\n", "é", "日本語", "🙂", "\ufffd"]
WORDS += ["<", "<th", "[T", "{", "ST"]
MARKUP = ["<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>thought", "<channel|>", "<|x|>"]
MARKUP += [CALL, BARE_CALL, "<tool_call>", "[TOOL_CALLS]add[ARGS]{}", "<pad>", "STOP"]
CHANNELS = ["<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|end|>", "<|start|>"]
CHANNELS += [' to=functions.add<|message|>{"a": "2"}<|call|>']
OPENS = r"<think>|\[THINK\]"
STOPS = [(), (), ("STOP",), ("\n\n", "語🙂"), ("was<pad>the", " was é")]


@cache
def codec_of(kind):
    tokenizer = tiny.byte_fallback_tokenizer() if kind == "bytes" else tiny.tokenizer()
    special = ["<pad>", "[THINK]", *(["<|message|>", "<|end|>"] if kind == "channels" else [])]
    tokenizer.add_tokens(special, special_tokens=True)
    return EpisodeCodec(None, DataSettings(), tokenizer, [tokenizer.eos_token_id])


def encode(codec, text):
    return codec.tokenizer.encode(text, add_special_tokens=False)


def stream(codec, ids, chats=True, tools=False, stop=(), prompt="say"):
    """The deltas' reasoning and content, and the message with streaming and without."""
    call = ModelCall("m", kit.chat("?") if chats else "?", TOOLS if tools else {})
    before, criteria = encode(codec, prompt), StopCriteria(codec.end_tokens, codec.detokenizer)
    row = Row(0, before, before, Uniforms(0), False, len(ids) + 1, SamplingParams(stop=stop))
    opened = starts_in_reasoning(before, codec.detokenizer)
    deltas, found = DeltaStream(codec, call, before, stop, opened), []
    for token in [*ids, *codec.end_tokens]:
        criteria.append(row, token, 0.0)
        if row.ended:
            break
        found += filter(None, [deltas.add([token], [])])
    whole = CallCodec(codec, DataSettings()).completion(call, before, last_turn(row, criteria))
    sent = ("".join(delta[part] for delta in found) for part in (0, 1))
    return *sent, deltas.finish(whole).message, whole.message


@pytest.mark.parametrize("kind", ["bpe", "bytes", "channels"])
def test_the_deltas_are_a_prefix_of_the_completion(kind):
    codec, rng, streamed = codec_of(kind), random.Random(kind), 0
    markup = CHANNELS * 4 + MARKUP if kind == "channels" else MARKUP
    for _ in range(400):
        pieces = [rng.choice(markup if rng.random() < 0.3 else WORDS) for _ in range(12)]
        ids = encode(codec, "".join(pieces[: rng.randint(1, 12)]))
        for _ in range(rng.choice([0, 0, 3])):  # stray bytes, and ids beyond the tokenizer's
            ids.insert(rng.randint(0, len(ids)), rng.randint(3, len(codec.tokenizer) + 20))
        chats, tools, stop = rng.random() < 0.8, rng.random() < 0.5, rng.choice(STOPS)
        prompt = rng.choice(["say", "say", "say <think>\n", "<pad>" * 4])
        reasoning, content, message, whole = stream(codec, ids, chats, tools, stop, prompt)
        case = codec.detokenizer.decode(ids), chats, tools, stop, prompt
        assert whole.get("reasoning_content", "").startswith(reasoning), case
        assert message["content"].startswith(content), case
        assert message | {"content": ""} == whole | {"content": ""}, case
        assert not any(text in part for text in stop for part in (reasoning, content)), case
        if message != whole:  # only in the two ways that streaming cannot foresee
            spaces = "tool_calls" in whole and message["content"].lstrip() == whole["content"]
            moved = re.sub(OPENS, "", content).strip() in whole.get("reasoning_content", "")
            assert spaces or moved, case
            assert message["content"].endswith(whole["content"]), case
        streamed += bool(reasoning or content)
    assert streamed > 120


@pytest.mark.parametrize(
    ("kind", "text", "options", "reasoning", "content"),
    [
        ("bpe", " the film 日本語 a<b", {}, "", " the film 日本語 a<b"),
        ("bytes", "<think>\nhm é\n</think>\n\nso it is\n", {}, "hm é", "so it is"),
        ("bpe", "hm</think>so", {"prompt": "<think>"}, "hm", "so"),
        ("bpe", "[THINK]hm[/THINK]so", {}, "hm", "so"),
        ("bpe", f"I will add. {CALL}", {"tools": True}, "", "I will add."),
        ("bpe", BARE_CALL, {"tools": True}, "", ""),
        ("bpe", BARE_CALL, {}, "", BARE_CALL),
        ("bpe", "a STORY STOP b", {"stop": ("STOP",), "chats": False}, "", "a STORY "),
        ("bpe", "<think>a<pad> ", {"chats": False}, "", "<think>a "),
        ("channels", f"{CHANNELS[0]}hm<|end|><|start|>{CHANNELS[1]}so", {}, "hm", "so"),
    ],
)
def test_text_is_held_back_only_while_it_is_in_doubt(kind, text, options, reasoning, content):
    codec = codec_of(kind)
    *sent, message, whole = stream(codec, encode(codec, text), **options)
    assert sent == [reasoning, content]
    assert message == whole


def test_a_token_costs_the_same_however_long_the_response(monkeypatch):
    codec, lengths = codec_of("bpe"), []
    decode = codec.detokenizer.decode

    def counted(ids, *rest):
        lengths.append(len(ids))
        return decode(ids, *rest)

    monkeypatch.setattr(codec.detokenizer, "decode", counted)
    deltas = DeltaStream(codec, ModelCall("m", kit.chat("?")), [5], ("STOP",), False)
    half = encode(codec, "é")[:1]  # an endless run of bytes that are no character
    for token in encode(codec, "the film 日本語" * 50) + half * 500:
        deltas.add([token], [])
    assert max(lengths) <= 16
    assert len(deltas.text.held + deltas.reply.unread) < 20
