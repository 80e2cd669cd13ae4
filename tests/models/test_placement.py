import pytest
import torch

from pagedllm.models.layers.attention import LayerSpec
from pagedllm.models.placement import place
from pagedllm_kernels import reference


def layer(window=None, heads=2, dim=64, **more):
    return LayerSpec(heads, dim, dim, torch.bfloat16, window, None, torch.device("cpu"), **more)


@pytest.mark.parametrize(("windowed", "full"), [(22, 4), (29, 5), (40, 8), (52, 10), (12, 12), (36, 12), (1, 27)])
def test_real_mixes_of_layers_waste_little(windowed, full):
    placed = place([layer(512)] * windowed + [layer()] * full, reference, True)
    assert len(set(placed.places)) == windowed + full
    assert [placed.windows[own.table] for own in placed.places] == [512] * windowed + [None] * full
    assert len(placed.windows) * len(placed.shelves) <= 1.15 * (windowed + full)


def test_narrow_layers_lie_several_to_a_column():
    placed = place([layer(512)] * 20 + [layer(dim=128)] * 5, reference, True)
    assert (len(placed.shelves), placed.windows, placed.parts) == (5, (None, 512, 512), (1, 2, 2))


def test_layers_that_do_not_fit_together_keep_all_their_pages():
    assert place([layer(512, heads=3), layer()], reference, True).windows == (None,)


def test_a_layer_keeps_what_a_later_one_reads_of_it():
    placed = place([layer(512), layer(source=0)], reference, True)
    assert (placed.windows, len(placed.shelves)) == ((None,), 1)
