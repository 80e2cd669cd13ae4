import pytest
import torch

import architectures
import pagedllm
import tiny
from pagedllm import UnsupportedError

INPUTS = {**tiny.padded(tiny.prompts(5, 30)), "max_new_tokens": 6}
ZEROS = torch.zeros_like(INPUTS["input_ids"])


@pytest.mark.parametrize(
    ("name", "marks"),
    [
        ("gemma3", {"token_type_ids": ZEROS}),
        ("qwen3_5:multimodal", {"mm_token_type_ids": ZEROS}),
        ("mistral3:multimodal", {}),
    ],
)
def test_text_from_a_processor_runs_on_the_engine(name, marks):
    model = architectures.build(name)
    tiny.assert_paged_is_stock(model, **INPUTS, **marks)
    assert pagedllm.stats(model).generated_tokens == 12  # the engine's own loop drew them
    tiny.assert_paged_is_stock(model, **INPUTS, **marks, num_beams=2)


def test_an_image_is_refused_and_falls_back():
    model = architectures.build("gemma3")
    model.config.mm_tokens_per_image = 1
    model = type(model)(model.config).eval()
    config, size = model.config, model.config.vision_config.image_size
    ids = torch.tensor([[5, *[config.image_token_id] * config.mm_tokens_per_image, 6]])
    inputs = {"input_ids": ids, "pixel_values": torch.rand(1, 3, size, size), "max_new_tokens": 4}
    inputs["token_type_ids"] = (ids == config.image_token_id).long()

    with pytest.raises(UnsupportedError, match=r"pixel_values|token_type_ids"):
        model.generate(**inputs, backend="paged")
    with pytest.warns(UserWarning, match=r"pixel_values|token_type_ids"):
        assert torch.equal(model.generate(**inputs, backend="auto"), model.generate(**inputs))
    assert pagedllm.stats(model).steps == 0


def test_a_text_models_token_types_are_not_dropped():
    with pytest.raises(UnsupportedError, match="token_type_ids"):
        tiny.model("gpt2").generate(**INPUTS, token_type_ids=ZEROS, backend="paged")
