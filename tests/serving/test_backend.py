"""The backend of `serve`, on plain tiny models: one that is paged, and two that are padded."""

import _thread
import random
import threading
from dataclasses import replace

import pytest
import torch

from ray_rlhf.rollout import engine
from ray_rlhf.rollout.served import backend as backends
from ray_rlhf.rollout.token_sampling import TokenSampler
from ray_rlhf.serving.calls import ApiError, Completion, ModelCall
from tests import kit, tiny
from tests.serving import served

CONTEXT = 96
FLOAT32 = ["model.dtype=float32"]
POISON = 77  # a token whose embedding is NaN


@pytest.fixture(scope="module", params=["llama", "bloom", "t5"])
def folder(request, tmp_path_factory):
    sizes = {"max_position_embeddings": CONTEXT} if request.param == "llama" else {}
    return tiny.language_model(tmp_path_factory.mktemp("any") / "m", request.param, **sizes)


@pytest.fixture(scope="module")
def backend(folder):
    return served.load(folder, overrides=[*FLOAT32, f"rollout.context_tokens={CONTEXT}"])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama") / "m"
    return tiny.language_model(folder, "llama", max_position_embeddings=CONTEXT)


def call(prompt="the film", max_tokens=8, **more):
    return ModelCall("m", prompt, max_tokens=max_tokens, **{"seed": (1,)} | more)


def mixed_calls(count, seed=0):
    rng = random.Random(seed)
    return [
        call(
            tuple(rng.choices(range(100, 300), k=rng.randint(1, 40))),
            rng.randint(1, 20),
            temperature=rng.choice([None, 0, 0.7, 1e-30]),
            top_p=rng.choice([None, 0.8]),
            top_k=rng.choice([None, 0, 5, 10**30]),
            stop=rng.choice([(), ("a", "e")]),
            seed=(number,),
            stream=rng.random() < 0.5,
        )
        for number in range(count)
    ]


def is_empty(backend):
    batch = backend.batch
    if batch.paged:
        allocator = batch.paged.engine.scheduler.allocator
        assert allocator.free == allocator.pages - 1
    return not (batch.rows or batch.padded.chunks or batch.padded.waiting)


def test_calls_that_come_and_go_get_what_each_would_get_alone(backend):
    calls, rng, live, cancelled = mixed_calls(16), random.Random(0), [], []
    alone = [served.answers(backend, replace(own, stream=False))[0] for own in calls]
    for own in calls:
        live.append(served.submit(backend, own)[0])
        events, cancel = served.submit(backend, call(max_tokens=80, temperature=0))
        cancelled.append(events)
        if rng.random() < 0.5:
            backend.step()
        cancel()
    assert served.finish(backend, *live) == alone
    for own, (*deltas, last) in zip(calls, live, strict=True):
        assert last.message["content"].startswith("".join(delta.content for delta in deltas))
        assert own.stream or not deltas
    assert sum(map(len, live)) > 2 * len(live)
    served.answers(backend, call())
    assert is_empty(backend) and not any(cancelled)


def test_an_idle_backend_notices_a_signal_that_does_not_wake_it(backend):
    rescue = threading.Timer(30, served.submit, [backend, call()])
    rescue.start()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, _thread.interrupt_main).start()
        while True:
            backend.step()
    assert not rescue.finished.is_set()
    rescue.cancel()


@pytest.mark.parametrize("steps_per_sync", [1, 5])
def test_the_logprobs_are_the_plain_models(backend, folder, monkeypatch, steps_per_sync):
    monkeypatch.setitem(engine._STEPS_PER_SYNC, "cpu", steps_per_sync)
    prompt, tokenizer = (110, 120, 70), tiny.tokenizer()
    asking = call(prompt, 12, temperature=0.5, top_k=30, logprobs=20, stream=True)
    events = served.submit(backend, asking)[0]
    others = [served.submit(backend, call(logprobs=count))[0] for count in (None, 0)]
    backend.step()
    row = next(iter(backend.batch.rows))
    done, silent, bare = served.finish(backend, events, *others)
    assert silent.logprobs is None and silent.message == bare.message
    assert [token.likeliest for token in bare.logprobs] == [()] * bare.completion_tokens
    model, ids = tiny.plain(folder), torch.tensor([row.ids])
    if model.config.is_encoder_decoder:
        logits = model(input_ids=torch.tensor([prompt]), labels=ids).logits[0]
    else:
        logits = model(torch.tensor([[*prompt, *row.ids]])).logits[0, len(prompt) - 1 : -1]
    right = logits.log_softmax(1)
    kit.assert_close(right.gather(1, ids.T)[:, 0], [token.logprob for token in done.logprobs])
    found = [[value for _, value in token.likeliest] for token in done.logprobs]
    kit.assert_close(right.topk(20).values, found)
    first = done.logprobs[0]
    assert [data.decode(errors="replace") for data, _ in first.likeliest] == tokenizer.batch_decode(
        right[0].topk(20).indices[:, None]
    )
    assert first.data.decode(errors="replace") == tokenizer.decode(row.ids[:1])
    streamed = [token for delta in events[:-1] for token in delta.logprobs]
    assert streamed and streamed == done.logprobs[: len(streamed)]


@pytest.mark.parametrize("fault", ["NaN", "exception"])
def test_a_row_that_fails_disturbs_no_other(backend, fault):
    def poison(_, inputs, embedded):
        if fault == "exception" and (inputs[0] == POISON).any():
            raise IndexError("poisoned")
        return embedded.masked_fill((inputs[0] == POISON)[..., None], torch.nan)

    model = backend.batch.backbone.model
    embeddings = (
        model.encoder if model.config.is_encoder_decoder else model
    ).get_input_embeddings()
    calls = [call((110, 120, 130 + number), 6, temperature=0) for number in range(4)]
    expected = served.answers(backend, *calls)
    with embeddings.register_forward_hook(poison):
        early = served.submit(backend, calls[0])[0]
        backend.step()
        later = [calls[1], call((110, POISON, 120)), *calls[2:]]
        first, failed, *rest = served.answers(backend, *later)
    assert [*served.finish(backend, early), first, *rest] == expected
    assert failed.status == 500
    assert ("not finite" if fault == "NaN" else "poisoned") in failed.message
    assert is_empty(backend)


def test_a_batch_too_large_for_the_memory_goes_on_with_fewer_rows(backend, monkeypatch):
    draw = TokenSampler.__call__

    def limited(self, logits, uniforms):
        if len(logits) > 3:
            raise torch.OutOfMemoryError
        return draw(self, logits, uniforms)

    calls = [call((110 + number,), 6, temperature=0) for number in range(8)]
    expected = served.answers(backend, *calls)
    monkeypatch.setattr(TokenSampler, "__call__", limited)
    assert served.answers(backend, *calls) == expected


def test_the_context_bounds_a_call(backend):
    seq2seq = backend.batch.backbone.seq2seq
    room = CONTEXT if seq2seq else 6
    prompt = (110,) * (CONTEXT - 6)
    calls = [call(prompt, most, temperature=0) for most in (None, room, room + 1)]
    default, fitting, *refused = served.answers(backend, *calls, call(prompt * 2, None))
    assert default == fitting
    assert (default.completion_tokens, default.finish_reason) == (room, "length")
    assert [(error.status, error.code) for error in refused] == [
        (400, "context_length_exceeded")
    ] * 2


def test_a_small_cache_preempts_rows_and_refuses_what_it_cannot_hold(llama):
    small = served.load(llama, overrides=[*FLOAT32, "rollout.kv_cache_tokens=64"])
    calls = mixed_calls(12, seed=1)
    alone = [served.answers(small, own)[0] for own in calls]
    *found, refused = served.answers(small, *calls, call((110,) * 60, 5))
    assert found == alone
    assert refused.code == "context_length_exceeded" and "kv_cache_tokens" in refused.message
    assert is_empty(small)


def test_a_call_that_leaves_sampling_out_gets_the_settings_own(llama):
    given = {"temperature": 0.6, "top_k": 9, "top_p": 0.9, "stop": ("e", "t")}
    settings = ["rollout.temperature=0.6", "rollout.top_k=9", "rollout.top_p=0.9"]
    tuned = served.load(llama, overrides=[*FLOAT32, *settings, "rollout.stop=[e, t]"])
    plain = served.load(llama, overrides=FLOAT32)
    default, explicit = served.texts(plain, call(max_tokens=60), call(max_tokens=60, **given))
    off = {"temperature": 1, "top_k": 0, "top_p": 1, "stop": ("never",)}
    found = served.texts(tuned, call(max_tokens=60), call(max_tokens=60, **off))
    assert found == [explicit, default] and explicit != default
    assert len(set(served.texts(plain, *[call(seed=None)] * 4))) == 4


def test_keys_names_and_the_queue_are_checked_at_once(monkeypatch):
    monkeypatch.setattr(backends, "MOST_CALLS", 2)
    backend = backends.ServedBackend(["m"], key="right")

    def refusal(key, name="m"):
        with pytest.raises(ApiError) as error:
            backend.submit(key, ModelCall(name, "?"), print)
        return error.value.status, error.value.code

    assert {refusal(key) for key in (None, "wrong", "é\ud800")} == {(401, "invalid_api_key")}
    assert refusal("right", "other") == (404, "model_not_found")
    for _ in range(2):
        backend.submit("right", call(), print)
    assert refusal("right") == (429, "rate_limit_exceeded")


def test_an_idle_backend_waits_and_every_call_gives_its_place_back(llama, monkeypatch):
    monkeypatch.setattr(backends, "MOST_CALLS", 3)
    monkeypatch.setattr(backends, "_IDLE_SECONDS", 60)
    backend = served.load(llama, overrides=FLOAT32)
    (thread := threading.Thread(target=backend.step, daemon=True)).start()
    thread.join(0.2)
    assert thread.is_alive()
    events, cancel = served.submit(backend, call(max_tokens=1))
    thread.join()
    assert isinstance(events[-1], Completion)
    cancel()  # too late to matter
    for _ in range(3):
        served.submit(backend, call())[1]()
        done, refused = served.answers(backend, call(), call(""))
        assert isinstance(done, Completion) and refused.status == 400
