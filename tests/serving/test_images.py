"""Images in `serve` and `chat`, through the official client and against plain transformers."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import openai
import PIL.Image
import pytest
import torch
from typer.testing import CliRunner

import ray_rlhf
from ray_rlhf.cli.app import app
from ray_rlhf.core.images import Image
from ray_rlhf.core.input_limits import IMAGE_PIXELS, REQUEST_IMAGES
from ray_rlhf.models.loading.classes import placeholder_ids
from ray_rlhf.models.vision.tower import Tower
from ray_rlhf.reporting.terminal import printable
from ray_rlhf.serving.apis import history
from ray_rlhf.serving.calls import ApiError, ModelCall
from ray_rlhf.serving.endpoint import Endpoint
from ray_rlhf.text.image_marks import mark
from tests import kit, plain_images, tiny, tiny_vision
from tests.plain_images import data_url, part
from tests.serving import served
from tests.serving.scripted import Scripted
from tests.shrinking import shrunk_model
from tests.tiny_vision import image, picture

A, B, TOKENS = image(0), image(1), 5
ASK = {"type": "text", "text": "what is it"}


@contextmanager
def client_of(backend):
    def run():
        while not done.is_set():
            backend.step()

    done, endpoint = threading.Event(), Endpoint(backend)
    (thread := threading.Thread(target=run)).start()
    try:
        with closing(endpoint), openai.OpenAI(base_url=endpoint.base_url, api_key="k") as client:
            yield client.with_options(max_retries=0, timeout=60)
    finally:
        done.set()
        served.submit(backend, ModelCall(backend.names[0], ""))  # this wakes the thread
        thread.join()


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "m"
    return tiny_vision.vision_model(folder, "qwen3_5", initializer_range=0.1)


@pytest.fixture(scope="module")
def client(name):
    with client_of(served.load(name, overrides=["model.dtype=float32"])) as client:
        yield client


@pytest.fixture(scope="module")
def scripted():
    with closing(Scripted()) as server:
        yield server


def ask(client, *parts, model="m"):
    messages = [{"role": "user", "content": list(parts)}]
    options = dict(temperature=0, max_tokens=TOKENS, logprobs=True)
    return client.chat.completions.create(model=model, messages=messages, **options).choices[0]


def logprobs(choice):
    return torch.tensor([token.logprob for token in choice.logprobs.content])


def plain_reply(name, messages, images):
    """Its text and its log-probs, decoded greedily."""
    model, processor = tiny_vision.plain(name)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    ids = tiny_vision.plain_inputs(processor, text, images)["input_ids"][0].tolist()
    reply, values = [], []
    while len(reply) < TOKENS and tiny.END not in reply:
        logits = plain_images.logits(model, processor, ids + reply, images)[-1]
        logits[placeholder_ids(model.config)] = -torch.inf
        reply.append(int(logits.argmax()))
        values.append(logits.log_softmax(0).max().item())
    return processor.decode(reply, skip_special_tokens=True), values


def turn(*images, text=ASK):
    return {"role": "user", "content": [*({"type": "image"} for _ in images), text]}


def test_the_same_text_with_other_images_gets_each_its_own_reply(client, name):
    upright = picture(3, (16, 32))
    turned = Image.from_bytes(plain_images.sideways(upright))
    sent = [(A,), (B,), (), (turned, A), (A,)]
    with ThreadPoolExecutor(len(sent)) as threads:
        choices = list(threads.map(lambda own: ask(client, *map(part, own), ASK), sent))
    for choice, own in zip(choices, [(A,), (B,), (), (upright, A), (A,)], strict=True):
        kit.assert_close(logprobs(choice), plain_reply(name, [turn(*own)], own)[1])
    assert not torch.allclose(logprobs(choices[0])[0], logprobs(choices[1])[0], atol=1e-3)


def test_a_response_is_continued_with_its_images(client, name):
    def respond(own, **more):
        shown = {"type": "input_image", "image_url": data_url(own.read()), "detail": "auto"}
        content = [shown, ASK | {"type": "input_text"}]
        more |= dict(temperature=0, max_output_tokens=TOKENS, top_logprobs=1)
        return client.responses.create(
            model="m", input=[dict(role="user", content=content)], **more
        )

    first = respond(A)
    (output,) = respond(B, previous_response_id=first.id).output
    messages = [turn(A), {"role": "assistant", "content": first.output_text}, turn(B)]
    found = torch.tensor([token.logprob for token in output.content[0].logprobs])
    kit.assert_close(found, plain_reply(name, messages, [A, B])[1])


def test_text_that_spells_a_placeholder_stays_text_in_every_role(client):
    def tokens(text):
        messages = [{"role": role, "content": text} for role in ("system", "user", "assistant")]
        messages.append({"role": "user", "content": [part(A), ASK | {"text": text}]})
        return client.chat.completions.create(model="m", messages=messages, max_tokens=1).usage

    assert tokens("<|image_pad|>").prompt_tokens > tokens("a").prompt_tokens + 4 * 5


def test_an_image_that_the_model_fails_on_hurts_no_other_request(name, monkeypatch):
    def encode(tower, own):
        return 1 / 0 if own == B else usual(tower, own)

    usual, backend = Tower.encode, served.load(name, overrides=["model.dtype=float32"])
    monkeypatch.setattr(Tower, "encode", encode)
    thin = image(4, (1000, 2))  # Qwen's processor refuses such a shape
    calls = [
        ModelCall("m", kit.chat(mark(own) + ASK["text"]), {}, TOKENS, 0, images=(own,))
        for own in (A, B, thin, A)
    ]
    first, failed, refused, last = served.answers(backend, *calls)
    assert (failed.status, refused.status) == (500, 400) and "1000×2" in refused.message
    assert first == last and first.message["content"] == plain_reply(name, [turn(A)], [A])[0]


def test_a_text_only_model_says_so(gpt2):
    with client_of(backend := served.load(gpt2)) as client:
        with pytest.raises(openai.BadRequestError, match="this model takes only text") as raised:
            ask(client, part(A), ASK, model=backend.names[0])
        assert raised.value.code == "images_not_supported" and gpt2 not in raised.value.message
        assert ask(client, ASK, model=backend.names[0]).logprobs.content


def test_no_url_is_fetched_and_a_bad_image_is_named(scripted, tmp_path):
    (file := tmp_path / "a.png").write_bytes(A.read())
    PIL.Image.new("1", (10_000, IMAGE_PIXELS.most // 10_000 + 1)).save(huge := io.BytesIO(), "PNG")
    own = f"127.0.0.1:{scripted.endpoint.port}/a.png"
    causes = dict.fromkeys([f"http://{own}", f"https://{own}", file.as_uri(), str(file)], "no URL")
    causes |= {"data:image/png;base64,?": "base64", data_url(b"text"): "is not an image"}
    causes |= {data_url(A.read()[:60]): "damaged", data_url(huge.getvalue()): str(IMAGE_PIXELS)}
    for url, cause in causes.items():
        with pytest.raises(openai.BadRequestError, match=cause) as raised:
            ask(scripted.client, ASK, {"type": "image_url", "image_url": {"url": url}})
        assert raised.value.param == "messages[0].content[1].image_url.url"
        content = [{"type": "input_image", "image_url": url}]
        refusal = scripted.refusal("responses", {"input": [{"role": "user", "content": content}]})
        assert refusal == (400, "invalid_image", "input[0].content[0].image_url")
    with pytest.raises(openai.BadRequestError, match=str(REQUEST_IMAGES)):
        ask(scripted.client, *[part(A)] * (REQUEST_IMAGES.most + 1))
    with pytest.raises(openai.BadRequestError, match="image that was not given"):
        ask(scripted.client, ASK | {"text": mark(A)})


def test_a_request_has_room_for_photos(scripted):
    photo = Image.from_bytes(A.read() + bytes(12_000_000))
    create = scripted.client.chat.completions.create
    create(model="org/run", messages=[{"role": "user", "content": [part(photo), ASK]}])
    assert scripted.calls[-1].images == (photo,)


def test_stored_responses_hold_each_image_once_and_within_a_bound(monkeypatch):
    monkeypatch.setattr(history, "MOST_IMAGE_BYTES", len(A.read()) + len(B.read()) - 1)
    stored = history.History()
    for number in "123":
        stored.add(None, number, [], (image(0), image(0)))
    assert stored.conversation(None, "1")[1][0] is stored.conversation(None, "3")[1][1]
    stored.add(None, "4", [], (B,))
    assert stored.conversation(None, "4") == ([], (B,))
    with pytest.raises(ApiError, match="not found"):
        stored.conversation(None, "3")


def test_chat_attaches_an_image_to_the_next_turn(name, tmp_path):
    def chat(*lines):
        options = "--temperature=0", f"--max-new-tokens={TOKENS}", "--set=model.dtype=float32"
        return CliRunner().invoke(app, ["chat", name, *options], input="\n".join(lines))

    (file := tmp_path / "my photo.png").write_bytes(A.read())
    printed = chat(f"/image '{file}' ", ASK["text"], ASK["text"], "/clear", ASK["text"]).stdout
    first = plain_reply(name, [turn(A)], [A])[0]
    second = plain_reply(name, [turn(A), {"role": "assistant", "content": first}, turn()], [A])[0]
    replies = first, second, plain_reply(name, [turn()], [])[0]
    assert printed == "".join(f"{printable(reply)}\n" for reply in replies)
    failed = chat("/image missing.png", ASK["text"])
    assert (failed.exit_code, failed.stdout) == (2, "") and "missing.png" in failed.stderr


def test_several_adapters_on_a_hybrid_agree_with_peft(project):
    base = shrunk_model(project / "base", "qwen3_5")
    for run, rank in ("a", 2), ("b", 4):
        own = [f"model.name={base}", f"output_dir={run}", f"lora.rank={rank}", "data.eval=null"]
        ray_rlhf.train(
            "offline.yaml", [*own, "train.steps=1", f"model.num_layers_unfrozen={rank - 1}"]
        )
    backend, prompt = served.load("a", "b", base), tuple(range(5, 45))
    assert backend.batch.paged and backend.batch.backbone.mixers
    calls = [ModelCall(own, prompt, {}, TOKENS, 0, logprobs=0) for own in backend.names]
    answers = served.answers(backend, *calls)
    for answer, adapter in zip(answers, ("a/adapter", "b/adapter", None), strict=True):
        model, ids = tiny.plain(base, adapter), list(prompt)
        for token in answer.logprobs:
            value, drawn = model(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(0).max(0)
            assert token.logprob == pytest.approx(value.item(), abs=1e-4)
            ids.append(int(drawn))
    assert len({round(answer.logprobs[0].logprob, 3) for answer in answers}) == 3
