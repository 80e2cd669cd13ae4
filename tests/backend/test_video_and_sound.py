import dataclasses

import pytest
import torch
import transformers

import architectures
import pagedllm
import pictures
import tiny
from pictures import words

_SPECTRA = {"max_source_positions": 8, "num_mel_bins": 8}
_OMNI = {
    "audio_config": {"num_mel_bins": 8, "output_dim": 64},
    "text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}},
}
_HEARERS = {
    "Qwen2Audio": {"audio_config": _SPECTRA},
    "Voxtral": {"audio_config": {**_SPECTRA, "intermediate_size": 256}},
    "Gemma4": {
        "audio_config": {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "output_proj_dims": 64}
    },
    "Qwen2_5OmniThinker": _OMNI,
}


def noise(seeds, *shape):
    return torch.stack([torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds])


def around(placeholders, rows):
    return tiny.padded([[*words(16), *placeholders, *words(20, 1)]] * rows)


def assert_clips_are_stocks(model, inputs_of):
    """The prompts have the same tokens, so a clip that was dropped, swapped or taken from the cache would show."""
    settings = {
        "max_new_tokens": 4,
        "suppress_tokens": pictures.MARKS,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    pagedllm.enable(model, max_num_batched_tokens=19, max_num_seqs=8)
    first = tiny.assert_paged_is_stock(model, **inputs_of([1]), **settings)
    both = tiny.assert_paged_is_stock(model, **inputs_of([2, 1]), **settings)
    assert (first.logits[0][0] - both.logits[0][0]).abs().max() > 0.005
    before = pagedllm.stats(model).cached_tokens
    tiny.assert_paged_is_stock(model, **inputs_of([1]), **settings)
    assert pagedllm.stats(model).cached_tokens - before == 32


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "llava_onevision"])
def test_video_is_stocks(name):
    model = pictures.build(name)
    mark, opener = model.config.video_token_id, getattr(model.config, "vision_start_token_id", None)

    def inputs_of(seeds):
        if name == "llava_onevision":
            return around([mark] * 9, len(seeds)) | {"pixel_values_videos": noise(seeds, 2, 3, 16, 16)}
        inputs = around([opener, *[mark] * 8, 4] if name == "qwen2_5_vl" else [opener, *[mark] * 4, 4] * 2, len(seeds))
        return inputs | {
            "pixel_values_videos": noise(seeds, 32, 96).flatten(0, 1),
            "video_grid_thw": torch.tensor([[2, 4, 4]] * len(seeds)),
            "mm_token_type_ids": 2 * (inputs["input_ids"] == mark).long(),
        }

    assert_clips_are_stocks(model, inputs_of)


def hearer(name):
    kind = getattr(transformers, f"{name}ForConditionalGeneration")
    default = kind.config_class()
    settings = architectures.small_settings(default, {})
    marks = [field.name for field in dataclasses.fields(default) if field.name.endswith(("_id", "_token_index"))]
    settings = dict(zip(marks, pictures.MARKS, strict=False)) | settings
    settings |= {part: settings.get(part, {}) | changes for part, changes in _HEARERS[name].items()}
    if "Omni" in name:
        settings["vision_start_token_id"] = pictures.MARKS[-1]
    return architectures.make_wide(kind._from_config, kind.config_class(**settings), {}, 0)


@pytest.mark.parametrize("name", _HEARERS)
def test_sound_is_stocks(name):
    model = hearer(name)
    opener = getattr(model.config, "audio_start_token_id", 3)

    def inputs_of(seeds):
        inputs = around([opener, *[model.config.audio_token_id] * (2 if name == "Voxtral" else 4), 4], len(seeds))
        heard = torch.ones(len(seeds), 16, dtype=torch.long)
        if name == "Gemma4":
            return inputs | {"input_features": noise(seeds, 16, 128), "input_features_mask": heard.bool()}
        mask = {} if name == "Voxtral" else {"feature_attention_mask": heard}
        return inputs | {"input_features": noise(seeds, 8, 16), **mask}

    assert_clips_are_stocks(model, inputs_of)
