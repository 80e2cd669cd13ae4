"""What is read from a checkpoint before any rank loads it."""

import json

from torch import nn
from transformers import AutoModelForCausalLM, Gemma3Config, GenerationConfig

import tiny
from pagedllm.distributed import layout
from pagedllm.distributed.sharding import Checkpoint


def test_each_layer_is_split_by_its_own_kv_heads():
    model = tiny.model(num_attention_heads=12, num_key_value_heads=6, head_dim=16, hidden_size=96)
    model.model.layers[1].self_attn.k_proj = nn.Linear(96, 3 * 16)
    assert layout.fitting_sizes(model) == [1, 3, 6, 12]
    assert list(layout.kv_copies(model, 6).values()) == [1, 2]


def test_a_model_with_a_vision_tower_is_split_by_its_text_models_plan():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(text_config=tiny.model("gemma3_text").config.to_dict(), vision_config=vision)
    model = AutoModelForCausalLM.from_config(config)
    styles = layout.splits(model)
    assert styles["model.language_model.layers.1.self_attn.o_proj"] == "inputs"
    assert not any("vision" in name for name in styles)
    assert layout.fitting_sizes(model) == [1, 2, 4]


def test_an_outline_has_the_defaults_that_the_loaded_model_has(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"repetition_penalty": 1.5}))
    for arguments, penalty in (({}, 1.5), ({"generation_config": GenerationConfig(repetition_penalty=2.0)}, 2.0)):
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path, **arguments)
        outline = Checkpoint(str(tmp_path), "auto", False, arguments).outline()
        assert outline.generation_config.repetition_penalty == loaded.generation_config.repetition_penalty == penalty
