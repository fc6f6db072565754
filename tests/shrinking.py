"""A tiny random model of any architecture in transformers, made by shrinking its default config."""

import re

import torch
import transformers as hf

from tests import tiny

_DEPTH = r"(num_hidden|n|num|(num_)?(en|de)coder)_layers?|num_blocks|depth|num_layers_per_stack"
# The first pattern that matches a setting's name gives its value.
_SIZES = {
    r"(decoder_|unpadded_|src_|tgt_)?vocab_size(_per_layer_input)?": tiny.VOCABULARY,
    r".*(vocab_size|vocab|vocab_size_base|codebook_size)": 64,
    r"(out_|text_|cross_attention_)?hidden_size(_global)?|adapter_(in|out)_dim": 32,
    r"adapter_input_size|base_channels|downsample_hidden_size|codebook_dim": 32,
    r"d_model|n_embd|emb_dim|embed(ding)?_(dim|size)|lru_width": 32,
    r"word_embed_proj_dim|(in|out)put_embedding_size|attention_hidden_size|ple_embed_dim": 32,
    r".*(key_value|kv)_heads|num_query_groups|linear_num_key_heads": 2,
    r"mamba_(n|num)_heads": 8,
    r"index(er)?_(n|num)_heads": 32,  # with few, scores tie at zero and rounding picks the keys
    r".*(_heads|n_head)": 4,
    r"qk_head_dim": 16,
    r"(.*_)?(head_?dim|head_size|d_head|dim_head|d_kv|kv_channels|rotary_dim)": 8,
    r"mamba_d_ssm": 64,
    r".*(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|d_ff|dff|dim_ff|d_inner)": 48,
    r".*(_rank|_lowrank|d_state|state_size|per_layer_input|router_hidden_size)": 8,
    r"num_experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k|zero_expert_num": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 4,
    r"(n|num)_groups?|topk_group|mamba_n_groups|n_shared_experts|first_k_dense_replace": 1,
    r"(mamba_)?chunk_size": 8,
    r"sliding_window(_size)?|(attention_)?window_size|index_topk": 6,  # shorter than the rows
    r"max_position_embeddings|n_positions": 256,
}
# Sizes that a default config may leave as None, although its model needs them.
_NEEDED = r"head_dim|num_key_value_heads|(num|n)_(routed_)?experts(_per_tok)?|n_group|topk_group"
_NEEDED += r"|n_shared_experts"
_TOKENS = dict(eos_token_id=tiny.END, bos_token_id=tiny.START, pad_token_id=tiny.PAD)
_TOKENS |= dict(decoder_start_token_id=tiny.START)
_MOST_PARAMETERS = 50_000_000

_HYBRID = ["linear_attention", "full_attention", "linear_attention"]
_ZAMBA = dict(num_hidden_layers=4, layers_block_type=["linear_attention", "hybrid"] * 2)
_ZAMBA |= dict(attention_hidden_size=64, attention_head_dim=16, mamba_headdim=16)
_INDEXER = dict(indexer_n_heads=32, indexer_kv_heads=1, indexer_head_dim=8, indexer_budget=4)
_ROPE = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1])
# What those rules cannot guess, by model type. Some add a kind of layer that the default lacks.
SETTINGS = {
    "bailing_hybrid": dict(n_group=1, topk_group=1),
    "bamba": dict(attn_layer_indices=[1]),
    "cohere_compass_text": dict(rope_parameters={"full_attention": _ROPE}),
    "dbrx": dict(attn_config=dict(rope_theta=1e4, clip_qkv=8.0, kv_n_heads=2)),
    "dory": dict(num_hidden_layers=4, n_input_layers=1, n_recurrent_layers=2, n_output_layers=1)
    | dict(layer_types=["sliding_attention", "full_attention"] * 2, initializer_range=0.2),
    "emu3": dict(vocabulary_map={"<image>": 319, "<|extra_200|>": 318}),
    "gemma3n_text": dict(num_kv_shared_layers=1, num_hidden_layers=4)
    | dict(layer_types=["sliding_attention", "full_attention"] * 2)
    | dict(intermediate_size=48, activation_sparsity_pattern=[0.95, 0.0] * 2),
    "granitemoehybrid": dict(num_hidden_layers=3, layer_types=_HYBRID),
    "hrm_text": dict(num_layers_per_stack=2, num_hidden_layers=8, H_cycles=2, L_cycles=1),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "kolibri1_1": dict(head_dim=16, index_num_heads=2),
    "lfm2": dict(num_hidden_layers=3, layer_types=["conv", "full_attention", "conv"]),
    "lfm2_moe": dict(num_hidden_layers=3, layer_types=["conv", "full_attention", "conv"]),
    "mamba2": dict(hidden_size=32, num_heads=8, head_dim=8),
    "qwen4_exp_text": _INDEXER | dict(indexer_compress_ratio=2, head_dim=8),
    "reformer": dict(axial_pos_embds_dim=[16, 16], axial_pos_shape=[16, 16]),
    "xlm": dict(causal=True),
    "xlstm": dict(hidden_size=128, embedding_dim=128),
    "xmod": dict(default_language="en_XX"),
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | dict(n_mamba_heads=4),
}


def shrunk_model(folder, architecture):
    """Saved with a tokenizer. Raises if plain transformers cannot build, reload and run it."""
    for attempt in _configs(architecture):
        try:
            return _saved(folder, attempt())
        except Exception as error:
            failure = error
    raise failure


def _configs(architecture):
    """Shallow if the config allows it, and with its defaults for None if they work."""
    kind = hf.CONFIG_MAPPING[architecture]
    for shallow in (True, False):
        for fill in (False, True):
            yield lambda a=shallow, b=fill: kind(**_settings(kind(**_own(kind)), a, b))


def _own(kind):
    return SETTINGS.get(kind.model_type, {})


def _settings(default, shallow, fill, tower=False):
    """The arguments that differ from the default's."""
    values, found = default.to_dict(), {}
    for name, value in values.items():
        if isinstance(part := getattr(default, "__dict__", {}).get(name), hf.PretrainedConfig):
            own = _settings(part, shallow, fill, tower or bool(re.search("vis|audio|vq", name)))
            found[name] = own | ({"model_type": part.model_type} if part.model_type else {})
        elif name in _TOKENS:
            found[name] = _TOKENS[name]
        elif name == "is_decoder" and not values.get("is_encoder_decoder"):
            found[name] = not tower
        elif re.fullmatch(_DEPTH, name) and type(value) is int:
            depth = min(value, 1 if tower else _depth(values, value)) if shallow else value
            found[name] = depth
            lists = (key for key, one in values.items() if _per_layer(one, value))
            found |= {key: values[key][:depth] for key in lists}
        elif (
            name == "rope_parameters" and "mrope_section" in default.ignore_keys_at_rope_validation
        ):
            found[name] = value | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
        elif type(value) is int or (fill and value is None and re.fullmatch(_NEEDED, name)):
            sizes = (size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name))
            if (size := next(sizes, None)) and (value is None or value > 1):
                found[name] = size
    if "kv_lora_rank" in found and "num_key_value_heads" in found:  # latent attention has no groups
        found["num_key_value_heads"] = 4
    return found | _own(type(default))


def _per_layer(value, depth):
    return isinstance(value, list) and len(value) == depth


def _depth(values, full):
    """The fewest layers, from 3, that have one of each kind."""
    lists = [list(map(str, one)) for one in values.values() if _per_layer(one, full)]
    return max([3, *(one.index(kind) + 1 for one in lists if len(set(one)) < 5 for kind in one)])


def _auto_class(config):
    if type(config) in hf.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return hf.AutoModelForMultimodalLM
    causal = type(config) in hf.MODEL_FOR_CAUSAL_LM_MAPPING
    return hf.AutoModelForCausalLM if causal else hf.AutoModelForSeq2SeqLM


def _saved(folder, config):
    auto_class = _auto_class(config)
    with torch.device("meta"):
        size = auto_class.from_config(config).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32)
    with torch.no_grad():  # large enough that every part matters, and no bias or gate is zero
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    model, report = type(model).from_pretrained(folder, output_loading_info=True)
    if report["missing_keys"]:
        raise ValueError(f"its own checkpoint lacks {min(report['missing_keys'])}")
    ids = torch.arange(5, 20)[None]
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    if not model(input_ids=ids, use_cache=False, **inputs).logits.isfinite().all():
        raise ValueError("its logits are not finite")
    return str(folder)
