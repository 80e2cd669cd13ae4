import pytest
import torch

from kernel_cases import IMPLEMENTATIONS, load_implementation
from pagedllm_kernels import reference

BYTES = torch.randint(256, (1_200_000,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_any_size_and_alignment_gives_the_references_sum(name):
    kernels, device = load_implementation(name)
    spans = [(0, 0), (0, 16), (8, 24), (2, 66), (16, 21), (32, 1_100_000)]
    moved = BYTES.to(device)

    sums = kernels.checksums([moved[start:end] for start, end in spans]).tolist()

    assert sums == reference.checksums([BYTES[start:end] for start, end in spans]).tolist()
    assert len(set(sums)) == len(spans)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_edits_that_keep_a_plain_sum_are_seen(dtype):
    weight = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    one_bit = weight.clone()
    one_bit.view(torch.uint8)[40, 7] ^= 1
    edits = [weight, -weight, weight.flip(0), weight.flip(1), weight.T, weight.roll(1, 0), 0 * weight, one_bit]

    sums = reference.checksums([edit.contiguous().view(torch.uint8).flatten() for edit in edits])

    assert len(set(sums.tolist())) == len(edits)
