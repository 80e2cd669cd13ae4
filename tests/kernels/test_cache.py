"""Every implementation's new_cache and write_kv, against the reference."""

from dataclasses import dataclass

import pytest
import torch

from kernel_cases import CPU, IMPLEMENTATIONS, int32_views, laid_out, load_implementation, nan_filled_cache
from pagedllm_kernels import FP8, reference

PAGES = 7


@dataclass(frozen=True)
class Case:
    tokens: int = 37
    kv_heads: int = 2
    page_size: int = 16
    key_dim: int = 128
    value_dim: int = 128
    dtype: torch.dtype = torch.float16
    key_layout: str = "heads-first"
    value_layout: str = "fused"
    first_page: int = 0
    fp8: bool = False
    in_order: bool = False  # as a prompt's slots are


CASES = {
    "fp32": Case(dtype=torch.float32),
    "fp16": Case(),
    "bf16": Case(dtype=torch.bfloat16),
    "fp8-from-fp16": Case(fp8=True),
    "fp8-from-bf16": Case(dtype=torch.bfloat16, fp8=True),
    "fp8-odd-heads": Case(kv_heads=5, key_dim=7, value_dim=13, dtype=torch.float32, fp8=True),
    "latent": Case(kv_heads=1, key_dim=64, value_dim=512),
    "one-token": Case(tokens=1),
    "every-slot": Case(tokens=PAGES * 16),
    "contiguous": Case(key_layout="contiguous", value_layout="contiguous"),
    "unaligned": Case(key_layout="unaligned", value_layout="unaligned"),
    "page-32": Case(page_size=32, kv_heads=3, key_dim=80, value_dim=80),
    "wider-keys": Case(key_dim=192, dtype=torch.bfloat16),
    "odd-heads": Case(kv_heads=5, key_dim=7, value_dim=13, dtype=torch.float32),
    "head-512": Case(kv_heads=1, key_dim=512, value_dim=512),
    "prompt-bf16": Case(dtype=torch.bfloat16, in_order=True),
    "prompt-fp8-odd-heads": Case(kv_heads=3, page_size=32, key_dim=43, value_dim=21, fp8=True, in_order=True),
    "past-element-2**31": Case(first_page=2**31 // (2 * 16 * 128)),
}


@pytest.fixture(params=IMPLEMENTATIONS)
def implementation(request):
    return load_implementation(request.param)


def make_inputs(case):
    generator = torch.Generator().manual_seed(0)
    key = torch.randn(case.tokens, case.kv_heads, case.key_dim, generator=generator).to(case.dtype)
    value = torch.randn(case.tokens, case.kv_heads, case.value_dim, generator=generator).to(case.dtype)
    if case.in_order:
        value[20, 0, 3] = torch.nan
        return key, value, torch.arange(case.tokens) + 13
    return key, value, torch.randperm(PAGES * case.page_size, generator=generator)[: case.tokens]


def written_pages(kernels, device, case, first_page):
    key, value, slots = make_inputs(case)
    shape = case.kv_heads, case.page_size, case.key_dim, case.value_dim
    caches = nan_filled_cache(kernels, first_page, PAGES, *shape, FP8 if case.fp8 else case.dtype, device)
    key, value = laid_out(key, case.key_layout, device), laid_out(value, case.value_layout, device)
    kernels.write_kv(key, value, *caches, *int32_views(slots + first_page * case.page_size, device=device))
    return [cache[first_page:].cpu().float() for cache in caches]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_write_kv_fills_the_slots_that_the_reference_fills_and_no_others(implementation, case):
    expected = written_pages(reference, CPU, case, first_page=0)

    actual = written_pages(*implementation, case, case.first_page)

    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_the_reference_puts_each_token_in_its_slot():
    case = CASES["odd-heads"]
    *states, slots = make_inputs(case)

    caches = written_pages(reference, CPU, case, first_page=0)

    for cache, tokens in zip(caches, states, strict=True):
        assert cache.shape == (PAGES, case.kv_heads, case.page_size, tokens.shape[2])
        assert cache.isfinite().sum() == tokens.numel()
        for slot, token in zip(slots.tolist(), tokens, strict=True):
            page, offset = divmod(slot, case.page_size)
            assert torch.equal(cache[page, :, offset], token)


@pytest.mark.parametrize("name", ["reference", *IMPLEMENTATIONS])
def test_fp8_takes_the_nearest_number_and_the_even_one_on_a_tie(name):
    kernels, device = (reference, CPU) if name == "reference" else load_implementation(name)
    numbers = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    low, high = numbers[:-1], numbers[1:]
    ties, even = (low + high) / 2, torch.where(torch.arange(126) % 2 == 0, low, high)
    given = torch.cat((numbers, ties, ties.nextafter(low), ties.nextafter(high), torch.tensor([1e-40, 464, 470, 3e38])))
    nearest = torch.cat((numbers, even, low, high, torch.tensor([0, 448, 448, 448])))
    given, nearest = (torch.stack((part, -part))[:, None] for part in (given, nearest))
    caches = kernels.new_cache(1, 1, 16, given.shape[2], given.shape[2], FP8, device)

    kernels.write_kv(given.to(device), given.to(device), *caches, *int32_views(torch.arange(2), device=device))

    for cache in caches:
        assert torch.equal(cache[0, 0, :2].cpu().float(), nearest[:, 0])


@pytest.mark.parametrize("dtype", [torch.float16, FP8], ids=["fp16", "fp8"])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_value_that_is_not_finite_becomes_a_key_of_nan(implementation, bad, dtype):
    kernels, device = implementation
    key, value = torch.ones(2, 3, 2, 24, dtype=torch.float16, device=device)
    value[1, 0, 20] = key[2, 1, 3] = bad
    keys, values = kernels.new_cache(1, 2, 16, 24, 24, dtype, device)

    kernels.write_kv(key, value, keys, values, *int32_views(torch.arange(3), device=device))

    assert (~keys[0, :, :3].float().isfinite()).sum(-1).tolist() == [[0, 24, 0], [0, 0, 1]]
    assert keys[0, 0, 1].float().isnan().all()
    assert values[0, :, :3].float().sum(-1).tolist() == [[24, 0, 24], [24, 24, 24]]


def test_a_token_with_a_negative_slot_is_skipped(implementation):
    kernels, device = implementation
    states = torch.arange(4.0, device=device).view(4, 1, 1).repeat(1, 2, 24).half()
    # A spare page on either side shows a write that strays.
    pools = nan_filled_cache(kernels, 0, 4, 2, 16, 24, 24, torch.float16, device)

    (slots,) = int32_views(torch.tensor([-1, 5, -16, 18]), device=device)
    kernels.write_kv(states, states, *(pool[1:3] for pool in pools), slots)

    expected = torch.full((4, 2, 16, 24), torch.nan, dtype=torch.float16)
    expected[1, :, 5], expected[2, :, 2] = 1, 3
    for pool in pools:
        torch.testing.assert_close(pool.cpu(), expected, rtol=0, atol=0, equal_nan=True)
