import pytest
import torch

import tiny
from pagedllm.models.split.stages import runs_layers_in_turn


def outline(family="llama"):
    with torch.device("meta"):
        return tiny.model(family, device="meta")


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "granite"])
def test_a_plain_stack_of_layers_can_be_cut_anywhere(family):
    model = outline(family)
    assert runs_layers_in_turn(model)
    assert all(parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize(
    ("rounds", "between", "verdict"),
    [
        (1, lambda new, old: new, True),
        (2, lambda new, old: new, False),
        (1, lambda new, old: new * 0.5, False),
        (1, lambda new, old: new + old, False),
    ],
    ids=["plain", "looped", "scaled", "residual"],
)
def test_a_model_that_does_more_with_its_layers_cannot(rounds, between, verdict, monkeypatch):
    def forward(self, input_ids, **_):
        hidden = self.embed_tokens(input_ids)
        for layer in [*self.layers] * rounds:
            hidden = between(layer(hidden), hidden)
        return self.norm(hidden)

    model = outline()
    monkeypatch.setattr(type(model.model), "forward", forward)
    assert runs_layers_in_turn(model) == verdict
