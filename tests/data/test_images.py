"""From each layout of a row with images to the records that workers get."""

import json
import random
from itertools import count
from pathlib import Path

import datasets
import pandas as pd
import pytest

from ray_rlhf.config.data import DataSettings
from ray_rlhf.core.errors import InputError
from ray_rlhf.data.files import SourceRow
from ray_rlhf.data.formats import read_item
from ray_rlhf.data.split import split_rows
from ray_rlhf.driver.inputs import data_fingerprints
from ray_rlhf.models.loading.base import base_skeleton
from ray_rlhf.planning.plan import tokenize_split
from tests import kit, tiny_vision
from tests.tiny_vision import image, picture

A, B = image(0), image(1, (20, 60))
SLOT = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    names = "qwen3_vl", "gemma3", "idefics3"
    return {name: tiny_vision.vision_model(folder / name, name) for name in names}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set/pictures").mkdir(parents=True)
    for name, one in ("a", A), ("b", B):
        (tmp_path / f"set/pictures/{name}.png").write_bytes(one.read())
    return tmp_path / "set"


@pytest.fixture
def read(models, tmp_path):
    numbers = count()

    def read(rows, method="sft", model="idefics3", more=(), eval_data=None, **data):
        if isinstance(rows, Path):
            rows, data["train"] = None, str(rows)
        name = models.get(model, model)
        config = kit.settings(name, *more, algorithm={"name": method}, data=data)
        read.split = split_rows(config, rows, eval_data)
        base = base_skeleton(config.model, config.classifies)
        return tokenize_split(config, base, read.split, tmp_path / f"tokens{next(numbers)}")

    return read


def plain_ids(name, messages, images, **options):
    processor = tiny_vision.plain_processor(name)
    rendered = processor.apply_chat_template(messages, **options)
    return tiny_vision.plain_inputs(processor, rendered, images)["input_ids"][0].tolist()


PATHS = ["pictures/a.png", "pictures/b.png"]
MARKED = "<image>or<image>?"
URLS = [{"type": "image_url", "image_url": {"url": one.data_url()}} for one in (A, B)]
LAYOUTS = {
    "trl": {"messages": kit.chat([SLOT, text("or"), SLOT, text("?")], "no"), "images": PATHS},
    "llama_factory": {"messages": kit.chat(MARKED, "no"), "images": PATHS},
    "verl": {"prompt": kit.chat(MARKED), "response": "no", "images": [{"image": x} for x in PATHS]},
    "openai": {"messages": kit.chat([URLS[0], text("or"), URLS[1], text("?")], "no")},
    "alpaca": {"instruction": MARKED, "output": "no", "images": [" pictures\\a.png", PATHS[1]]},
}


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_each_layout_gives_the_processors_own_tokens_beside_rows_of_text(
    read, models, folder, suffix
):
    rows = [*LAYOUTS.values(), {"messages": kit.chat("q", "no"), "images": []}]
    files = [folder / f"{number}.{suffix}" for number in range(len(rows))]
    for row, file in zip(rows, files, strict=True):
        kit.write_lines(file, [row]) if suffix == "jsonl" else pd.DataFrame([row]).to_csv(file)
    name, messages = models["idefics3"], LAYOUTS["trl"]["messages"]
    *examples, only_text = read(folder).train
    *prompts, _ = read(folder, "grpo").train
    whole = plain_ids(name, messages, [A, B])
    asked = plain_ids(name, messages[:1], [A, B], add_generation_prompt=True)
    assert len(examples) == len(LAYOUTS) and not only_text.sequences[0].images
    for example, prompt in zip(examples, prompts, strict=True):
        (tokens,) = example.sequences
        assert (tokens.ids, tokens.spans, prompt.ids) == (whole, [(len(asked), len(whole))], asked)
        assert prompt.text == MARKED and "base64" not in json.dumps(prompt.columns)
        for images in tokens.images, prompt.images:
            assert [one.open() for one in images] == [A.open(), B.open()]
            assert all(isinstance(one.source, Path) for one in images)


def test_tables_of_datasets_and_rows_from_python_leave_their_images_on_disk(read, tmp_path):
    cells = [[{"bytes": one.read(), "path": "gone.png"}] for one in (A, B)]
    features = {"prompt": datasets.Value("string"), "images": [datasets.Image()]}
    columns = {"prompt": ["q"] * 3, "images": [*cells, []]}
    table = datasets.Dataset.from_dict(columns, datasets.Features(features))
    table.to_parquet(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(train=table).save_to_disk(tmp_path / "splits")
    given = [{"prompt": "q", "image": one} for one in (picture(0), B.read(), None)]
    paths = (tmp_path / name for name in ("rows.parquet", "saved", "splits"))
    for rows in *paths, table, table.to_pandas(), given:
        data = read(rows, "grpo")
        assert [[one.open() for one in row.images] for row in data.train] == [
            [A.open()],
            [B.open()],
            [],
        ]
        assert [row.text for row in data.train] == ["<image>q", "<image>q", "q"]
        assert isinstance(data.train[1].images[0].source, Path) and not data.other_columns
    assert table[0]["images"][0].size == A.size  # the user's own table still decodes


@pytest.mark.parametrize("model", ["qwen3_vl", "gemma3", "idefics3"])
def test_the_loss_falls_on_the_answers_wherever_the_images_are(read, models, model):
    rng, rows, wanted = random.Random(0), [], []
    for _ in range(12):
        pieces = [SLOT, SLOT, text("the sea\n"), text(" is")]
        asked = [rng.choices(pieces, k=rng.randint(1, 3)) for _ in range(rng.randint(1, 3))]
        answers = [f"so {number}" for number in range(len(asked))]
        messages = kit.chat(*(turn for pair in zip(asked, answers, strict=True) for turn in pair))
        images = rng.choices([A, B], k=sum(parts.count(SLOT) for parts in asked))
        rows.append({"messages": messages, "images": [one.read() for one in images]})
        wanted.append((plain_ids(models[model], messages, images), images, answers))
    decode = tiny_vision.plain_processor(models[model]).tokenizer.decode
    for example, (ids, images, answers) in zip(read(rows, model=model).train, wanted, strict=True):
        (tokens,) = example.sequences
        assert tokens.ids == ids and list(tokens.images) == images
        assert [decode(ids[a:b]) for a, b in tokens.spans] == [f"{x}<end>" for x in answers]


@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_both_sides_of_a_pair_have_the_image(read, method):
    rows = [{"prompt": "q", "chosen": "good", "rejected": "bad", "image": A.read()}]
    sides = {name: kit.chat("<image>q", rows[0][name]) for name in ("chosen", "rejected")}
    data = read([*rows, sides | {"images": [A.read()]}], method)
    found = [tokens for example in data.train for tokens in example.sequences]
    assert found[:2] == found[2:] and [tokens.images for tokens in found] == [(A,)] * 4


@pytest.mark.parametrize("model", ["qwen3_vl", "gemma3", "idefics3"])
def test_text_that_spells_a_placeholder_stays_text(read, models, model):
    words = "an <image>, <|image_pad|>, <|video_pad|>, <start_of_image> or <image_soft_token> tag"
    base = base_skeleton(kit.settings(models[model]).model, False)
    rows = [{"messages": kit.chat(words, words)}]
    for said in words, "q":
        rows.append({"messages": kit.chat([SLOT, text(said)], said), "image": A.read()})
    examples = [example.sequences[0] for example in read(rows, model=model).train]
    for found in examples, list(read(rows, "grpo", model).train):
        none, spelled, usual = (row.ids.count(base.model.config.image_token_id) for row in found)
        assert none == 0 < spelled == usual
        assert all(words in base.tokenizer.decode(row.ids) for row in found[:2])
    assert all(base.tokenizer.decode(x.scored) == f"{words}<end>" for x in examples[:2])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_truncation_cuts_only_text(read, models, method, side):
    long = "the film was good " * 20
    rows = [{"messages": kit.chat(f"{long}<image>{long}", "so", long, "no"), "image": A.read()}]
    rows.append({"messages": kit.chat("<image>" * 9, "no"), "images": [A.read()] * 9})
    data = read(rows, method, truncate=side, max_prompt_tokens=90, max_dropped=1)
    (row,) = data.train
    ids = row.ids if method == "grpo" else list(row.sequences[0].prompt)
    own = plain_ids(models["idefics3"], kit.chat([SLOT]), [A])
    whole = own[own.index(max(own[:12])) : -1]  # from the token that opens the image
    assert len(whole) > 20 and str(whole)[1:-1] in str(ids) and len(ids) <= 90
    assert "1 dropped, as the row's images do not fit" in " ".join(data.describe())


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"image": "pictures/c.png"}, "is missing: there is no file .*set/pictures/c.png"),
        ({"image": "rows.jsonl"}, "rows.jsonl, is not an image"),
        ({"image": "cut.png"}, "cut.png, is damaged"),
        ({"image": "http://127.0.0.1:9/a.png"}, "is a URL, and none is fetched"),
        ({"image": 7}, "should be a path"),
        ({"prompt": "<image>q", "images": PATHS}, "images, 2, is not that of the <image> .*, 1"),
        ({"prompt": kit.chat([SLOT])}, "images, 0, is not that of the parts"),
        ({"prompt": "<image>q", "images": []}, "'images' has no image"),
        ({"completion": kit.chat([SLOT], first="assistant")}, "writes only text"),
    ],
)
def test_a_bad_image_is_named_with_its_row(folder, cells, message):
    (folder / "cut.png").write_bytes(A.read()[:-30])
    good = {"prompt": "q", "completion": "a"}
    kit.write_lines(folder / "rows.jsonl", [good, good | cells])
    data = {"train": str(folder / "rows.jsonl")}
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{message}"):
        split_rows(kit.settings(algorithm={"name": "sft"}, data=data))


def test_a_model_that_would_not_see_the_image_is_refused(read, gpt2):
    rows = [{"prompt": "q", "chosen": "a", "rejected": "b", "image": A.read()}]
    with pytest.raises(InputError, match=r"row 1: .* takes only text"):
        read(rows, "dpo", gpt2)
    with pytest.raises(InputError, match=r"row 1: .* a reward model reads only text"):
        read(rows, "reward_model", gpt2)
    scored = [f"rewards=[{{type: model, name: {gpt2}}}]"]
    with pytest.raises(InputError, match=r"row 1: .* ignore_images"):
        read(rows, "grpo", more=scored)
    assert read(rows, "grpo", more=[*scored, "rewards.0.ignore_images=true"]).train


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_a_row_is_known_by_its_images_bytes(read, folder, method):
    rows = [{"prompt": "q", "completion": "a", "image": path} for path in PATHS]
    kit.write_lines(folder / "rows.jsonl", [*rows, {"prompt": "r", "completion": "a"}])
    held_out = [{"prompt": "q", "completion": "a", "image": B.read()}]
    data = read(folder, method, eval_data=held_out, max_dropped=1)
    assert len(data.train) == 2 and "also held out" in data.counts.lines()[0]

    before = data_fingerprints(read(folder, method), read.split)
    assert before == data_fingerprints(read(folder, method), read.split)
    (folder / PATHS[0]).write_bytes(image(2).read())
    assert before != data_fingerprints(read(folder, method), read.split)


@pytest.mark.parametrize("empty", [None, "", []])
def test_a_text_rows_empty_cell_does_not_make_the_image_column_unused(empty):
    row = SourceRow("row 1", {"prompt": "a", "response": "b", "image": empty, "note": "c"})
    assert read_item(row, DataSettings(), "responses").unused == ["note"]
