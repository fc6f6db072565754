"""An export has its base's own files and keys, and differs only where training changed it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
import yaml
from safetensors.torch import load_file

import ray_rlhf
from ray_rlhf.config.model import ModelSettings
from ray_rlhf.store.model_files import ModelFiles, editing, read_json
from ray_rlhf.text.tokenizer import load_tokenizer
from ray_rlhf.text.tokenizer_files import save_tokenizer
from tests import kit, tiny

SAMPLING = {"eos_token_id": tiny.END, "pad_token_id": tiny.PAD, "temperature": 0.7, "top_p": 0.8}
CARD = "---\nlicense: other\nlicense_name: tide-1.0\nlicense_link: LICENSE\ntags: [x]\n---\nHello"


def published_base(folder):
    """A Llama in the layout of transformers 4, as most of the hub's models are."""
    tiny.language_model(folder, "llama")
    with editing(folder / "config.json") as config:
        del config["rope_parameters"], config["dtype"]
        config |= {"rope_theta": 100000, "torch_dtype": "bfloat16", "their_own": {"key": 1}}
    words = {"bos_token": "<start>", "eos_token": "<end>", "pad_token": "<pad>"}
    older = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": tiny.CHAT}
    for name, content in {
        "tokenizer_config.json": words | older | {"additional_special_tokens": ["<start>"]},
        "special_tokens_map.json": words,
        "generation_config.json": SAMPLING,  # which transformers refuses to save, with no do_sample
        "preprocessor_config.json": {"size": 8},
    }.items():
        (folder / name).write_text(json.dumps(content))
    for name, text in {"README.md": CARD, "LICENSE": "Be kind.", "notes.txt": "private"}.items():
        (folder / name).write_text(text)
    return folder


def train(*overrides):
    return ray_rlhf.train("offline.yaml", ["train.steps=1", "train.keep_best=null", *overrides])


def front_matter(folder):
    return yaml.safe_load((folder / "README.md").read_text().split("---")[1])


@pytest.mark.parametrize(
    "overrides",
    [
        ["lora.rank=4"],
        ["lora=null"],
        ["model.quantization=nf4", "lora.init=loftq", "lora.loftq_rounds=2"],
    ],
)
def test_the_bases_files_and_keys_are_kept(project, overrides):
    base = published_base(project / "base")
    run = train(f"model.name={base}", *overrides)
    out = ray_rlhf.export(run, "out")
    changed = {
        path.name
        for path in base.iterdir()
        if not (out / path.name).exists() or (out / path.name).read_bytes() != path.read_bytes()
    }
    assert changed == {"config.json", "model.safetensors", "README.md", "notes.txt"}
    assert not (out / "notes.txt").exists()
    for folder in (out, *run.glob("model"), *run.glob("base")):
        config = read_json(folder / "config.json")
        assert config == read_json(base / "config.json") | {"torch_dtype": "float32"}
    licence = {"license": "other", "license_name": "tide-1.0", "license_link": "LICENSE"}
    assert front_matter(out).items() >= licence.items()


def test_a_whole_models_export_needs_no_base_and_passes_its_licence_on(project):
    base = published_base(project / "base")
    first = train(f"model.name={base}", "lora=null")
    second = train(f"model.name={first}", "output_dir=second")
    assert front_matter(ray_rlhf.export(second, "next"))["license_name"] == "tide-1.0"
    shutil.rmtree(base)
    out = ray_rlhf.export(first, "out")
    assert read_json(out / "config.json")["rope_theta"] == 100000
    assert (out / "LICENSE").read_text() == "Be kind."


def test_a_template_with_new_tokens_changes_only_their_keys(project):
    base = published_base(project / "base")
    Path("chat.jinja").write_text(tiny.CHAT_ML)
    out = ray_rlhf.export(train(f"model.name={base}", "model.chat_template=chat.jinja"), "out")
    end = hf.AutoTokenizer.from_pretrained(out).convert_tokens_to_ids("<|im_end|>")
    for name, changes in {
        "config.json": {"vocab_size": tiny.VOCABULARY + 2, "torch_dtype": "float32"},
        "generation_config.json": {"eos_token_id": [tiny.END, end]},
        "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": tiny.CHAT_ML},
        "special_tokens_map.json": {"eos_token": "<|im_end|>"},
    }.items():
        assert read_json(out / name) == read_json(base / name) | changes
    added = {
        token["content"]: token["id"] for token in read_json(out / "tokenizer.json")["added_tokens"]
    }
    assert added["<|im_end|>"] == end >= tiny.VOCABULARY
    assert 'PARAMETER stop """<|im_end|>"""' in (out / "Modelfile").read_text()


def test_a_tokenizer_without_tokenizer_json_gets_added_tokens(tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    base.mkdir(), out.mkdir()
    tiny.tokenizer().backend_tokenizer.model.save(str(base))
    words = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<end>")
    (base / "special_tokens_map.json").write_text(json.dumps(words))
    (base / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    (template := tmp_path / "chat.jinja").write_text(tiny.CHAT_ML)
    settings = ModelSettings(name=str(base), chat_template=str(template))
    save_tokenizer(trained := load_tokenizer(settings), settings, out)
    assert (out / "merges.txt").exists() and not (out / "tokenizer.json").exists()
    assert read_json(out / "added_tokens.json")["<|im_end|>"] == trained.eos_token_id
    loaded, turns = hf.AutoTokenizer.from_pretrained(out), kit.chat("the film", "was good")
    assert loaded.apply_chat_template(turns) == trained.apply_chat_template(turns)
    assert (loaded.eos_token, loaded.bos_token) == ("<|im_end|>", "<end>")


def test_a_tokenizer_that_is_not_the_bases_is_saved_whole(tmp_path, gpt2):
    other = tiny.tokenizer("<start> $A", size=300)
    save_tokenizer(other, ModelSettings(name=gpt2), tmp_path)
    assert hf.AutoTokenizer.from_pretrained(tmp_path).encode("a story") == other.encode("a story")


@pytest.mark.parametrize("with_config", [False, True])
def test_a_tokenizer_that_only_the_models_config_names_loads_without_it(tmp_path, with_config):
    base, out = tmp_path / "base", tmp_path / "out"
    base.mkdir(), out.mkdir()
    tiny.tokenizer().backend_tokenizer.model.save(str(base))
    for folder in (base, out) if with_config else (base,):
        (folder / "config.json").write_text('{"model_type": "gpt2"}')
    settings = ModelSettings(name=str(base))
    save_tokenizer(trained := load_tokenizer(settings), settings, out)
    assert hf.AutoTokenizer.from_pretrained(out).encode("a story") == trained.encode("a story")
    assert (out / "merges.txt").exists() == with_config


def test_only_the_code_that_a_config_names_is_copied(tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    base.mkdir(), out.mkdir()
    for name, text in {
        "processor_config.json": '{"auto_map": {"AutoProcessor": "processing.Mine"}}',
        "processing.py": "from .pixels import resize",
        "pixels.py": "from . import processing",
        "private.py": "",
    }.items():
        (base / name).write_text(text)
    ModelFiles(str(base)).copy(["processor_config.json", "absent.json"], out)
    assert {path.stem for path in out.iterdir()} == {"processor_config", "processing", "pixels"}


def test_float16_is_stored_and_declared_and_refused_if_it_overflows(project):
    run = train()
    kit.command("export", run, "out", "--dtype=float16")
    assert {tensor.dtype for tensor in load_file("out/model.safetensors").values()} == {torch.half}
    assert tiny.plain("out").dtype == torch.half
    with pytest.raises(ray_rlhf.InputError, match="one of float32, bfloat16, float16"):
        ray_rlhf.export(run, "out", dtype="int8")

    def enlarge(model):
        model.transformer.wpe.weight[-1] = 1e5

    earlier = Path("out/model.safetensors").read_bytes()
    large = tiny.language_model(project / "large", "gpt2", enlarge)
    run = train(f"model.name={large}", "output_dir=other")
    refusal = kit.command("export", run, "out", "--dtype=float16", status=2).stderr
    assert "wpe.weight overflows float16" in refusal
    assert Path("out/model.safetensors").read_bytes() == earlier
