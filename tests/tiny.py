"""Tiny random models, saved with a tokenizer as a hub would hold them."""

from functools import cache
from string import ascii_lowercase

import peft
import tokenizers
import torch
import transformers as hf

END, START, PAD = 0, 1, 2
VOCABULARY = 320
CHAT = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
_CORPUS = [
    "the film was good and the food was bad",
    "a story of the sea is not so long as this one",
    "what is two and two in all, when we come to think about it",
]

_SIZES = dict(hidden_size=32, num_hidden_layers=3, num_attention_heads=4, initializer_range=0.2)
_LLAMA = _SIZES | dict(intermediate_size=48, num_key_value_heads=2)
ARCHITECTURES = {
    "gpt2": _SIZES,
    "gpt_neo": _SIZES | dict(attention_types=[[["global", "local", "global"], 1]], window_size=4),
    "gptj": _SIZES | dict(rotary_dim=4),
    "gpt_neox": _SIZES | dict(intermediate_size=48),
    "opt": _SIZES | dict(ffn_dim=48, word_embed_proj_dim=16, init_std=0.2),
    "bloom": _SIZES,
    "falcon": _SIZES,
    "llama": _LLAMA,
    "mistral": _LLAMA | dict(sliding_window=4),
    "qwen2": _LLAMA,
    "gemma2": _LLAMA | dict(head_dim=8, sliding_window=4, final_logit_softcapping=3.0),
    "t5": dict(d_model=32, d_kv=8, d_ff=48, num_layers=3, num_heads=4, decoder_start_token_id=PAD),
    "phi3": _LLAMA,
    "qwen3": _LLAMA | dict(head_dim=8),
    "gemma3_text": _LLAMA
    | dict(head_dim=8, sliding_window=4, layer_types=["sliding_attention", "full_attention"] * 2)
    | dict(num_hidden_layers=4, query_pre_attn_scalar=8),
    "granite": _LLAMA | dict(logits_scaling=2.0),
    "mixtral": _LLAMA | dict(num_local_experts=2),
    "bart": dict(
        d_model=32,
        encoder_layers=1,
        decoder_layers=3,
        encoder_attention_heads=4,
        decoder_attention_heads=4,
        encoder_ffn_dim=48,
        decoder_ffn_dim=48,
        decoder_start_token_id=END,
        init_std=0.2,
    ),
}


def tokenizer(template="$A", size=VOCABULARY, **options):
    """Byte-level BPE. `template` says which special tokens it puts around a text."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<end>", "<start>", "<pad>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(_CORPUS, trainer)
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[("<end>", END), ("<start>", START)]
    )
    special = dict(eos_token="<end>", bos_token="<start>")
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **special | options)


def byte_fallback_tokenizer(**options):
    """Llama 2's kind: it spells in bytes all but spaces and the small ASCII letters."""
    words = ["</s>", "<s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    words += ["\u2581", *ascii_lowercase]
    vocabulary = {word: number for number, word in enumerate(words)}
    return hf.LlamaTokenizer(vocab=vocabulary, merges=[], **options)


@cache
def chat_tokenizer():
    return tokenizer("<start> $A", chat_template=CHAT)


def model_config(architecture, **changes):
    tokens = dict(vocab_size=VOCABULARY, eos_token_id=END, bos_token_id=START, pad_token_id=PAD)
    return hf.AutoConfig.for_model(architecture, **tokens | ARCHITECTURES[architecture] | changes)


def auto_class(config):
    return hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM


def language_model(folder, architecture, edit=None, **changes):
    torch.manual_seed(0)
    config = model_config(architecture, **changes)
    model = auto_class(config).from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.1)
        if edit:
            edit(model)
    model.save_pretrained(folder)
    tokenizer("$A <end>" if config.is_encoder_decoder else "$A").save_pretrained(folder)
    return str(folder)


def eager_to_end(model, push=4.0):
    """An `edit` for gptj, whose head has a bias, or for gpt2."""
    if model.lm_head.bias is None:
        end = model.lm_head.weight[END]
        model.transformer.ln_f.bias += push * end / end.square().sum()
    else:
        model.lm_head.bias[END] += push


def classifier(folder, own_tokenizer, **changes):
    torch.manual_seed(1)
    config = model_config("gpt2", **changes)
    hf.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    own_tokenizer.save_pretrained(folder)
    return str(folder)


def encoder(folder):
    """A BERT with neither a pooler nor a classifier."""
    torch.manual_seed(0)
    sizes = _SIZES | dict(intermediate_size=48, vocab_size=VOCABULARY, pad_token_id=PAD)
    hf.BertForMaskedLM(hf.BertConfig(**sizes)).save_pretrained(folder)
    special = dict(eos_token=None, sep_token="<end>", pad_token="<pad>")
    tokenizer("<start> $A <end>", **special).save_pretrained(folder)
    return str(folder)


def plain(name, adapter=None):
    """As transformers and PEFT load it, with none of our code."""
    config = hf.AutoConfig.from_pretrained(name)
    own = getattr(hf, config.architectures[0])
    model = (own if own.can_generate() else auto_class(config)).from_pretrained(name)
    return (peft.PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


def peft_adapter(folder, name, **options):
    """A non-zero adapter on every block of a gpt2, written by PEFT."""
    torch.manual_seed(2)
    given = dict(r=3, lora_alpha=5, target_modules=["c_attn"], init_lora_weights=False) | options
    model = plain(name)
    if given.get("task_type") == "SEQ_CLS":
        model = hf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)
    model = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True, **given))
    model.save_pretrained(folder)
    return model.eval()
