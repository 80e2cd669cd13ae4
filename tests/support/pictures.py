"""A tiny random model of any image-text type, and what its processor would make of prompts with random pictures.

model = pictures.build("qwen2_5_vl")
inputs = pictures.batch(model, [[5, 6, Picture(1), 7], [8, 9]])
"""

import dataclasses
import inspect
import random
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import architectures
import tiny

PATCH, SIDE = 4, 16
_FIRST_SPECIAL = 235  # the ids from here on mark images
MARKS = list(range(_FIRST_SPECIAL, tiny.VOCAB))

_VISION = {
    "image_size": SIDE,
    "patch_size": PATCH,
    "num_patches": 16,
    "num_position_embeddings": 16,
    "position_embedding_size": 16,
    "mm_posemb_size": 16,
    "pos_emb_height": 4,
    "pos_emb_width": 4,
    "pooling_kernel_size": 2,
    "window_size": 2 * PATCH,
    "fullatt_block_indexes": [1],
    "global_attn_indexes": [1],
    "deepstack_visual_indexes": [0, 1],
    "num_key_value_heads": 4,
    **dict.fromkeys(("projection_dim", "mm_embed_dim", "output_proj_dims", "text_hidden_size", "mlp_dim"), 64),
}
_WHOLE = {
    "mm_tokens_per_image": 4,
    "image_grid_pinpoints": [[SIDE, SIDE], [SIDE, 2 * SIDE]],
    **dict.fromkeys(("projection_dim", "projector_hidden_size", "projection_hidden_size"), 64),
    "alignment_intermediate_size": 64,
}
_BLOCKS = {"use_bidirectional_attention": "vision"}
_CODES = {"<image>": 258, **{f"IMGIMG{letter}Z": _FIRST_SPECIAL + n for n, letter in enumerate("ABCDEFGH")}}
_CODER = {"base_channels": 32, "channel_multiplier": [1, 1, 1], "num_embeddings": 8, "resolution": SIDE}
_MINICPM = {"insert_layer_id": 1, "vision_config": {"insert_layer_id": 1}}


def _planes(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": list(sections)}}


_EXCEPTIONS = {
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "chameleon": {"vocabulary_map": _CODES, "vq_config": _CODER},
    "cosmos3_edge": {"text_config": _planes(2, 3, 3)},
    "ernie4_5_vl_moe": {"text_config": {**_planes(3, 3, 2), "moe_intermediate_size": [32, 32]}},
    "fuyu": {"patch_size": PATCH},
    "gemma4": {"text_config": _BLOCKS, "vision_config": {}},
    "gemma4_unified": {"text_config": _BLOCKS, "vision_config": {}},
    "got_ocr2": {"vision_config": {"image_size": 2 * SIDE, "window_size": 4}},
    "granite4_vision": {
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0], [-2, 1]],
        "qformer_config": {"encoder_hidden_size": 64},
    },
    "hunyuan_vl": {"text_config": {**_planes(2, 2, 2, 2), "head_dim": 16}, "vision_config": {"max_image_size": 32}},
    "idefics2": {"perceiver_config": {"resampler_n_latents": 4, "resampler_depth": 1, "resampler_n_heads": 4}},
    "janus": {"vq_config": {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 16}},
    "llama4": {"vision_config": {"intermediate_size": 256}},
    "minicpmv4_6": _MINICPM,
    "minicpmv4_7": _MINICPM,
    "muse_glimmer": {"out_hidden_size": 256},
    "ovis2": {"visual_indicator_token_ids": [254, 255, 256, 257, 258]},
    "paddleocr_vl": {"text_config": _planes(2, 3, 3)},
    "pp_chart2table": {"vision_config": {"image_size": 2 * SIDE, "window_size": 4}},
    "vipllava": {"vision_feature_layer": [-1, -2]},
}
_counts = WeakKeyDictionary()  # by model, the placeholders of a square picture and of a wide one


class Picture(NamedTuple):
    seed: int
    wide: bool = False  # twice as wide as high, where the model takes that


def names():
    return sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)


def words(count, seed=0):
    """Tokens that mark no image."""
    return random.Random(seed).choices(range(3, _FIRST_SPECIAL), k=count)


def build(name, seed=0, **changes):
    """An fp32 model in eval mode. `changes` go to the config of its text decoder."""
    exceptions = _EXCEPTIONS.get(name, {})
    default = AutoConfig.for_model(name, **{key: {} for key in exceptions if key == "vision_config"})
    settings = architectures.small_settings(default, changes) | _those_of(default, _WHOLE)
    marks = [field.name for field in dataclasses.fields(default) if field.name.endswith(("_id", "_token_index"))]
    settings |= {mark: _FIRST_SPECIAL + n for n, mark in enumerate(marks) if mark not in settings}
    if isinstance(vision := getattr(default, "vision_config", None), PreTrainedConfig):
        settings["vision_config"] |= _those_of(vision, _VISION)
    for key, value in exceptions.items():
        settings[key] = settings.get(key, {}) | value if key.endswith("_config") else value
    config = AutoConfig.for_model(name, **settings)
    _fit_planes(config.get_text_config(decoder=True))
    return architectures.make_wide(AutoModelForImageTextToText.from_config, config, {"dtype": torch.float32}, seed)


def batch(model, rows):
    """Each row is a list of tokens and `Picture`s. The rows are padded on the left."""
    takes = inspect.signature(model.forward).parameters
    tokens = [[token for item in row for token in _tokens(model, item)] for row in rows]
    inputs = tiny.padded(tokens) | _pixels(model, [[x for x in row if isinstance(x, Picture)] for row in rows])
    marks = (inputs["input_ids"] == _placeholder(model)).long()
    return inputs | {name: marks for name in takes if name.endswith("token_type_ids")}


def _those_of(config, values):
    names = {field.name for field in dataclasses.fields(config)}
    return {name: value for name, value in values.items() if name in names}


def _fit_planes(text):
    """The three planes of positions share out the frequencies."""
    rope = getattr(text, "rope_parameters", None)
    has_planes = "mrope_section" in getattr(text, "ignore_keys_at_rope_validation", ())
    if has_planes and "rope_type" in (rope or {}) and sum(rope.get("mrope_section", ())) != 8:
        pairs = int(8 * rope.get("partial_rotary_factor", 1))
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]


def _placeholder(model):
    return getattr(model.config, "image_token_id", None) or _CODES["<image>"]


def _tokens(model, item):
    if not isinstance(item, Picture):
        return [item]
    counts = _counts.setdefault(model, {})
    if item.wide not in counts:
        counts[item.wide] = _count(model, item)
    opener = getattr(model.config, "vision_start_token_id", None) or 3
    return [opener, *[_placeholder(model)] * counts[item.wide], 4]


@torch.no_grad()
def _count(model, picture):
    """The one number of placeholders that the model accepts."""
    for count in (4, 8, 16, 32, *range(1, 65)):
        _counts[model][picture.wide] = count
        try:
            model(**batch(model, [[5, picture, 6]]), use_cache=False)
        except (ValueError, RuntimeError) as error:
            failure = error
        else:
            return count
    raise failure


def _pixels(model, rows):
    takes, vision = inspect.signature(model.forward).parameters, getattr(model.config, "vision_config", None)
    pictures = [picture for row in rows for picture in row]
    if not pictures:
        return {}

    def random_like(picture, *shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(picture.seed))

    def stacked(*shape):
        return torch.stack([random_like(picture, *shape) for picture in pictures])

    count, side = len(pictures), max(torch.tensor(getattr(vision, "image_size", SIDE)).flatten().tolist())
    if "image_patches" in takes:
        return {"image_patches": stacked(4, 3 * PATCH**2).flatten(0, 1)[None]}
    if "target_sizes" in takes:
        return {
            "pixel_values": torch.cat([*stacked(1, 3, PATCH, 64 * PATCH)], 3),
            "target_sizes": torch.full((count, 2), 8),
        }
    if "image_grid_thw" in takes:
        grids = torch.tensor([[1, 4, 8 if picture.wide else 4] for picture in pictures])
        frames = getattr(vision, "temporal_patch_size", getattr(vision, "patch_temporal", None))
        flat = frames or model.config.model_type in ("cosmos3_edge", "ernie4_5_vl_moe", "video_llama_3")
        patch = [3 * (frames or 1) * PATCH**2] if flat else [3, PATCH, PATCH]
        pixels = torch.cat([random_like(x, grid.prod(), *patch) for x, grid in zip(pictures, grids, strict=True)])
        merges = {"image_merge_sizes": torch.full((count,), 2)} if "image_merge_sizes" in takes else {}
        return {"pixel_values": pixels, "image_grid_thw": grids, **merges}
    if "image_position_ids" in takes:
        across, size = (2, 2 * PATCH) if hasattr(vision, "mm_embed_dim") else (4, PATCH)
        places = torch.cartesian_prod(*[torch.arange(across)] * 2).flip(1).expand(count, -1, -1)
        return {"pixel_values": stacked(across**2, 3 * size**2).sigmoid(), "image_position_ids": places}
    if "spatial_shapes" in takes:
        shapes, mask = torch.full((count, 2), 4), torch.ones(count, 16, dtype=torch.int32)
        return {"pixel_values": stacked(16, 3 * PATCH**2), "spatial_shapes": shapes, "pixel_attention_mask": mask}
    if "pixel_attention_mask" in takes:  # each row has as many, and those of zeros are padding
        pixels = torch.zeros(len(rows), max(map(len, rows)), 3, side, side)
        for own, row in zip(pixels, rows, strict=True):
            for index, picture in enumerate(row):
                own[index] = random_like(picture, 3, side, side)
        return {"pixel_values": pixels, "pixel_attention_mask": pixels[:, :, 0] != 0}
    sizes = {"image_sizes": torch.full((count, 2), side)}
    if hasattr(model.config, "image_grid_pinpoints"):
        return {"pixel_values": stacked(2, 3, side, side), **sizes}
    name = "pixel_values_images" if "pixel_values_images" in takes else "pixel_values"
    return {name: stacked(3, side, side), **(sizes if getattr(vision, "model_type", "") == "pixtral" else {})}
