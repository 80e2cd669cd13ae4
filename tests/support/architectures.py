"""A tiny random model of any causal-LM type in the installed transformers.

Every kind of layer that the type has is kept, and whatever depends on a length does so within `REACH` tokens or so.
"""

import copy
import dataclasses

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tiny import BOS, PAD, VOCAB

REACH = 20
LAYERS = 4
_MAX_PARAMETERS = 30_000_000

# A config's field takes the size beside its name, unless it is off or derived by default.
_SIZES = {
    1: "n_group topk_group num_expert_group n_groups mamba_n_groups mamba_ngroups first_k_dense_replace "
    "num_dense_layers n_shared_experts num_shared_experts moe_num_shared_experts attn_layer_offset",
    2: "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts zero_expert_num o_groups "
    "swa_num_key_value_heads linear_num_key_heads n_mamba_heads attn_layer_period max_window_layers depth "
    "global_attn_every_n_layers global_attention_every_n_layers sliding_window_pattern no_rope_layer_interval "
    "layer_group_size index_n_heads index_num_heads indexer_n_heads index_topk_blocks n_layers_per_attn_res_block "
    "num_layers_per_stack heads_per_ngram split_ngram_parts",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers num_blocks decoder_layers encoder_layers "
    "num_decoder_layers num_encoder_layers",
    16: "head_dim dim_head d_head kv_channels attention_head_size swa_head_dim qk_nope_head_dim linear_head_dim "
    "linear_key_head_dim linear_value_head_dim mamba_head_dim mamba_headdim mamba_d_state state_size ssm_state_size "
    "index_head_dim indexer_head_dim hidden_size_per_layer_input laurel_rank adapter_rank hc_lowrank o_lora_rank "
    "router_hidden_size loop_gate_rank chunk_size mamba_chunk_size block_multiple_of",
    8: "qk_rope_head_dim rotary_dim n_routed_experts num_experts num_local_experts moe_num_experts mamba_n_heads "
    "mamba_num_heads index_block_size",
    REACH: "sliding_window sliding_window_size window_size attention_window_size keep_window_size index_topk "
    "local_attention_window_len floor_scale log_scaling_n_floor rel_extent indexer_budget",
    24: "attention_chunk_size v_head_dim query_pre_attn_scalar original_max_position_embeddings",
    32: "kv_lora_rank q_lora_rank moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size "
    "shared_experts_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size global_head_dim "
    "dim_model_base",
    2 * REACH: "local_attention",
    64: "hidden_size n_embd d_model emb_dim embed_dim embedding_dim embedding_size input_embedding_size "
    "output_embedding_size word_embed_proj_dim out_hidden_size pronunciation_embed_dim shape_embed_dim "
    "hidden_size_global adapter_in_dim adapter_out_dim adapter_input_size output_channels vision_output_dim "
    "projector_input_dim projector_output_dim",
    96: "intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size "
    "mlp_only_intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff dim_ff d_inner "
    "feed_forward_size",
    128: "mamba_d_ssm",
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size shape_vocab_size ngram_vocab_size_base "
    "encoder_hash_byte_group_vocab",
    1024: "max_position_embeddings n_positions",
}
_HEADS = (
    "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads linear_num_heads "
    "linear_num_value_heads"
)
_SIZE_OF = {name: size for size, names in [*_SIZES.items(), (4, _HEADS)] for name in names.split()}
# These are set wherever a config has the field.
_ALWAYS = {
    "num_key_value_heads": 2,
    "is_decoder": True,
    "use_sliding_window": True,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": None,
    "forced_eos_token_id": None,
    "decoder_start_token_id": BOS,
}
_KINDS_OF_LAYER = ("layer_types", "mlp_layer_types", "layers_block_type", "indexer_types")

_MIXED = ["sliding_attention", "full_attention"] * 2
_HYBRID = ["linear_attention", "full_attention"] * 2
_EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "layer_types": _MIXED,
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [3, 3, 2]}
            for kind in ("sliding_attention", "full_attention")
        },
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "clip_qkv": 2.0, "rope_theta": 10000.0}},
    "deepseek_v2": {"num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.5,
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": REACH},
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "dots3_note_text": {"sliding_window": REACH, "head_dim": 24, "per_layer_config": {}},
    "dots3_note_vision_encoder": {"mlp_layer_types": ["dense"] * LAYERS},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.4},
    "granitemoehybrid": {"layer_types": _HYBRID, "position_embedding_type": "rope"},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "hy_v4": {"indexer_types": ["full", "shared"] * 2},
    "inkling2_loop_text": {"loop_layer_index_start": 2, "loop_layer_index_end": 4},
    "kolibri1_1": {"index_compression": 4, "index_pool_size": 32, "index_num_local_tokens": 8},
    "laguna": {"layer_types": _MIXED},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"interleave_moe_layer_step": 2, "attn_scale": 0.5},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "mellum": {"layer_types": _MIXED},
    "minimax": {"block_size": 16},
    "ministral": {"head_dim": 16},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": REACH,
        "indexer_compress_ratio": 4,
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": REACH},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def _rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **more}}


_LONGROPE = _rope(
    "longrope",
    original_max_position_embeddings=24,
    short_factor=[1 + index / 10 for index in range(8)],
    long_factor=[2.0 + index for index in range(8)],
)
# What a type's defaults hide. A name is the type, a colon and what differs.
VARIANTS = {
    "deepseek_v3:yarn": _rope("yarn", factor=4.0, original_max_position_embeddings=256, mscale=1.0, mscale_all_dim=1.0),
    "deepseek_v3:no_q_lora": {"q_lora_rank": None},
    "falcon:alibi": {"alibi": True, "multi_query": False, "parallel_attn": False},
    "falcon:grouped": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "gemma2:softcap": {"attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
    "gemma3n_text:shared_kv": {"num_kv_shared_layers": 2},
    "gemma4_text:shared_kv": {"num_kv_shared_layers": 2},
    "gemma4_text:moe": {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gemma4_text:k_eq_v": {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "granitemoehybrid:nope": {"position_embedding_type": "nope"},
    "llama:dynamic": {"max_position_embeddings": 24, **_rope("dynamic", factor=8.0)},
    "llama:llama3": _rope(
        "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=24
    ),
    "llama:yarn": _rope("yarn", factor=4.0, original_max_position_embeddings=256),
    "llama4:multimodal": {},
    "minimax_m3_vl_text:indexed": {"layer_types": ["full_attention", "indexed_attention"] * 2},
    "mistral3:multimodal": {},
    "mixtral:window": {"sliding_window": REACH},
    "phi3:longrope": _LONGROPE,
    "phi3:window": {"sliding_window": REACH},
    "phimoe:longrope": {"rope_parameters": _LONGROPE["rope_parameters"] | {"short_mscale": 1.1, "long_mscale": 1.3}},
    "phimoe:window": {"sliding_window": REACH},
    "qwen3_5:multimodal": {},
    "qwen3_5_moe:multimodal": {},
    "starcoder2:window": {"sliding_window": REACH},
}


def names():
    """Every type and variant that the installed transformers has."""
    variants = [name for name in VARIANTS if name.partition(":")[0] in CONFIG_MAPPING]
    return sorted([*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *variants])


def build(name, seed=0, **changes):
    """An fp32 model in eval mode. `changes` go to the config of its text decoder.

    "gemma3" and "gemma4" are the multimodal classes, as in transformers; others have a ":multimodal" variant.
    """
    model_type, _, variant = name.partition(":")
    changes = copy.deepcopy({**(VARIANTS[name] if variant else {}), **changes})
    loading = {"dtype": torch.float32, "attn_implementation": changes.pop("attn_implementation", None)}
    config = AutoConfig.for_model(model_type, **small_settings(AutoConfig.for_model(model_type), changes))
    auto = AutoModelForImageTextToText if variant == "multimodal" else AutoModelForCausalLM
    make = auto.from_config
    if model_type.startswith("musicgen"):  # its causal LM takes only the decoder's part of the config
        config, make = config.decoder, MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]._from_config
    return make_wide(make, config, loading, seed, measure=variant != "longrope")  # 5.17 needs memory to build that


def make_wide(make, config, loading, seed, measure=True):
    """`make(config, **loading)`, with weights that make its context matter."""
    if measure:
        with torch.device("meta"):
            size = make(copy.deepcopy(config), **loading).num_parameters()
        if size > _MAX_PARAMETERS:
            raise ValueError(f"it would still have {size:,} parameters")
    torch.manual_seed(seed)
    model = make(config, **loading).eval()
    _widen(model)
    _check(model)
    return model


def small_settings(default, changes):
    """The arguments that make a small config of `default`'s class."""
    settings = {}
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        if isinstance(value, PreTrainedConfig):
            settings[name] = small_settings(value, changes if name == "text_config" else {})
            if value.model_type:
                settings[name]["model_type"] = value.model_type
        elif name in _ALWAYS:
            settings[name] = _ALWAYS[name]
        elif name in _SIZE_OF and field.default:
            settings[name] = _SIZE_OF[name]
        elif name == "rope_parameters" and "original_max_position_embeddings" in (value or {}):
            settings[name] = value | {"original_max_position_embeddings": 24}
        elif name in _KINDS_OF_LAYER and value and len(kinds := list(dict.fromkeys(value))) > 1:
            # Some types insist that the last layer is of the kind that it is by default.
            kinds.sort(key=lambda kind: kind == value[-1])
            settings[name] = (kinds * LAYERS)[-LAYERS:]
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = 4
    settings |= copy.deepcopy(_EXCEPTIONS.get(default.model_type, {}))
    return settings if "text_config" in settings else settings | changes


@torch.no_grad()
def _widen(model):
    """As initialised, a tiny model hardly reads its context, and many of its weights are zeros or ones."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.normal_(-2.5, 0.5)  # a recurrent state that lasts for tens of tokens
        elif "sink" in name:
            weight.normal_(1.0, 1.0)
        else:
            spread = 0.4 if "conv" in name and weight.shape[1:2] == (1,) else 0.12
            weight.add_(torch.randn_like(weight), alpha=spread)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias", "layer_scalar")):
            buffer.add_(torch.randn_like(buffer), alpha=0.1)


@torch.no_grad()
def _check(model):
    tokens = torch.tensor([[3, 4, 5, 6, 7, 8], [9, 10, 11, 12, 7, 8]])
    logits = model(input_ids=tokens, use_cache=False).logits[:, -1].log_softmax(-1)
    if not logits.isfinite().all():
        raise ValueError("its logits are not finite")
    if (logits[0] - logits[1]).abs().max() < 0.02:
        raise ValueError("its logits hardly depend on earlier tokens")
