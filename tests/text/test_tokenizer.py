import json

import pytest
import sentencepiece
import torch

from ray_rlhf import InputError
from ray_rlhf.models.loading.base import load_base
from ray_rlhf.text.tokenizer import end_tokens, load_tokenizer
from tests import kit, tiny


def test_the_end_token_pads_and_nothing_is_added(gpt2):
    base = load_base(kit.settings(gpt2).model)
    assert (base.tokenizer.pad_token_id, base.added) == (tiny.END, range(0))


def test_a_missing_end_token_is_added_and_a_missing_start_token_is_not(tmp_path):
    name = tiny.language_model(tmp_path, "gpt2")
    tiny.tokenizer(eos_token=None, bos_token=None).save_pretrained(name)
    base = load_base(kit.settings(name).model)
    assert list(base.added) == [base.tokenizer.eos_token_id] == [base.tokenizer.pad_token_id]
    assert base.tokenizer.bos_token is None


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("spare_rows", [0, 8])
def test_a_templates_tokens_start_at_the_mean_embedding(tmp_path, tied, spare_rows):
    size = len(tiny.tokenizer())
    options = dict(tie_word_embeddings=tied, vocab_size=size + spare_rows)
    name = tiny.language_model(tmp_path / "base", "llama", **options)
    (tmp_path / "chat.jinja").write_text(tiny.CHAT_ML)
    base = load_base(kit.settings(name, f"model.chat_template={tmp_path}/chat.jinja").model)
    assert base.tokenizer.convert_ids_to_tokens(list(base.added)) == ["<|im_end|>", "<|im_start|>"]
    assert base.tokenizer.eos_token == "<|im_end|>"
    for table in ("get_input_embeddings", "get_output_embeddings"):
        before, after = (getattr(one, table)().weight for one in (tiny.plain(name), base.model))
        assert torch.equal(after[:size], before[:size])
        kit.assert_close(after[size : size + 2], before[:size].mean(0).expand(2, -1), within=1e-7)


def test_the_token_that_ends_a_turn_in_the_models_own_template_ends_a_response(tmp_path):
    name = tiny.language_model(tmp_path, "gpt2")
    template = tiny.CHAT.replace("eos_token", "'<pad>'")
    tiny.tokenizer(chat_template=template).save_pretrained(name)
    base = load_base(kit.settings(name).model)
    assert end_tokens(base.tokenizer, base.model) == [tiny.END, tiny.PAD]


def test_an_encoder_is_no_language_model(tmp_path):
    with pytest.raises(InputError, match="only as a reward model"):
        load_base(kit.settings(tiny.encoder(tmp_path)).model)


def test_a_broken_template_is_reported(gpt2, tmp_path):
    (tmp_path / "chat.jinja").write_text("{% for m in messages %}")
    with pytest.raises(InputError, match="the chat template fails"):
        load_base(kit.settings(gpt2, f"model.chat_template={tmp_path}/chat.jinja").model)


# As LLaVA's processor has it: a string's characters have no `type`, so it would show nothing.
PARTS_ONLY = tiny.CHAT.replace(
    "{{ m.content }}",
    "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}",
)


@pytest.mark.parametrize("template", [tiny.CHAT, PARTS_ONLY], ids=["strings", "parts"])
@pytest.mark.parametrize("named", [None, "chat_template.json", "listed.json"])
def test_a_processors_template_is_used(tmp_path, template, named):
    name = tiny.language_model(tmp_path, "gpt2")
    stored = [{"name": "default", "template": template}] if named == "listed.json" else template
    file = tmp_path / (named or "chat_template.json")
    file.write_text(json.dumps({"chat_template": stored}), encoding="utf-8-sig")
    overrides = [f"model.chat_template={file}"] if named else []
    tokenizer = load_tokenizer(kit.settings(name, *overrides).model)
    text = tokenizer.apply_chat_template(kit.chat("hi", "yo"), tokenize=False)
    assert text == "<start>[user]hi<end>[assistant]yo<end>"


def test_the_tokenizers_own_template_comes_before_its_processors(tmp_path):
    name = tiny.language_model(tmp_path, "gpt2")
    tiny.chat_tokenizer().save_pretrained(name)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHAT_ML}))
    assert load_tokenizer(kit.settings(name).model).chat_template == tiny.CHAT


@pytest.mark.parametrize(("text", "message"), [("[]", "holds no chat"), ("{", "cannot load")])
def test_json_without_a_template_is_refused(gpt2, tmp_path, text, message):
    (tmp_path / "chat.json").write_text(text)
    with pytest.raises(InputError, match=message):
        load_tokenizer(kit.settings(gpt2, f"model.chat_template={tmp_path}/chat.json").model)


def test_a_checkpoint_with_only_a_sentencepiece_model_gives_its_tokens(tmp_path):
    tiny.model_config("llama").save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(kit.PROMPTS),
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        minloglevel=2,
    )
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    tokenizer, text = load_tokenizer(kit.settings(str(tmp_path)).model), "the film was 鳕 bad"
    assert tokenizer.encode(text, add_special_tokens=False) == own.encode(text)
