"""Every implementation's paged_attention against the reference, and the reference against dense attention."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from kernel_cases import CPU, IMPLEMENTATIONS, int32_views, laid_out, load_implementation, nan_filled_cache
from pagedllm_kernels import FP8, AttentionBatch, SharedPrefixes, reference

pytestmark = pytest.mark.usefixtures("two_threads")

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
DTYPES = {"fp32": FP32, "fp16": FP16, "bf16": BF16}
# In half precision the weights are rounded, and then the result: a unit in the last place for each.
TOLERANCE = {FP32: 2e-5, FP16: 2 * torch.finfo(FP16).eps, BF16: 2 * torch.finfo(BF16).eps}


@dataclass(frozen=True)
class Case:
    # Each request's query length and context length.
    requests: tuple = ((1, 70), (19, 19), (3, 33), (1, 1), (6, 41))
    heads: int = 8
    kv_heads: int = 2
    page_size: int = 16
    key_dim: int = 128
    value_dim: int = 128
    dtype: torch.dtype = FP16
    window: int | None = None
    softcap: float | None = None
    # Of the scaled scores. Wide enough that single keys matter.
    spread: float = 2.0
    layout: str = "heads-first"
    first_page: int = 0
    groups: tuple = ()  # each the pages that some requests share, and those requests
    padding: tuple = (0, 0)  # requests and rows
    chunked: bool = False
    sinks: bool = False
    slopes: bool = False
    latent: bool = False
    fp8: bool = False

    @property
    def query_dim(self):
        return self.key_dim + self.latent * self.value_dim

    @property
    def scale(self):
        return self.spread / self.query_dim**0.5

    def per_head(self, device):
        """The sinks and the slopes. One head's sink outweighs its keys, and one head has none."""
        sinks = torch.linspace(1, 9, self.heads, device=device)
        sinks[0] = -torch.inf
        slopes = torch.logspace(-1, -8, self.heads, base=2, device=device)
        return sinks if self.sinks else None, slopes if self.slopes else None

    def oldest_seen(self, position):
        if self.window is None:
            return 0
        return position // self.window * self.window if self.chunked else max(0, position + 1 - self.window)


def decoding(*lengths):
    return tuple((1, length) for length in lengths)


# These share a layer, since on a GPU every new layer costs seconds of compilation.
BATCHES = {
    "mixed": Case(((1, 300), (37, 37), (1, 5), (20, 150), (2, 64), (1, 1))),
    "decode-at-boundaries": Case(decoding(1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 128, 129)),
    "decode-long": Case(decoding(700)),
    "prefill-at-boundaries": Case(((3, 3), (4, 4), (5, 5), (15, 15), (16, 16), (17, 17), (65, 65))),
    "chunks-at-boundaries": Case(((7, 63), (8, 64), (9, 65), (2, 64), (2, 65), (2, 66))),
    "short-chunks-only": Case(((2, 40), (5, 70), (8, 8))),
    "window-of-one": Case(window=1),
    "window-inside-a-tile": Case(((1, 200), (40, 140), (1, 7), (1, 8), (9, 9)), window=7),
    "window-of-several-tiles": Case(((1, 400), (20, 330), *decoding(129, 130, 131, 193, 194)), window=130),
    "padded": Case(padding=(3, 5)),
    "padded-decode": Case(decoding(70, 3, 17), padding=(1, 1)),
    "shared": Case((*decoding(145, 40, 150, 200, 33), (9, 160), (1, 300)), groups=((9, (0, 6, 3)), (2, (4, 1)))),
    "shared-by-many-padded": Case(decoding(*range(65, 102)), groups=((4, range(37)),), padding=(3, 3)),
    "shared-long": Case(decoding(1100, 1030, 5), groups=((64, (1, 0)),)),
    "shared-past-a-window": Case(decoding(100, 97, 140), groups=((6, (0, 1, 2)),), window=20),
    "window-past-int32": Case(window=2**40),
    "chunked-inside-a-tile": Case(((1, 200), (40, 140), *decoding(7, 8, 14), (9, 9)), window=7, chunked=True),
    "chunked-over-tiles": Case(((1, 440), (30, 310), *decoding(150, 151)), window=150, chunked=True),
    "chunked-in-parts": Case(((5, 602),), window=300, chunked=True),
    "shared-past-a-chunk": Case(decoding(100, 97, 140), groups=((6, (0, 1, 2)),), window=50, chunked=True),
}
SHARED = Case((*decoding(300, 40, 261), (3, 50)), 4, 2, 16, 32, 32, groups=((16, (2, 0)),))
LONG = Case(((2, 530),), 4, 1, 16, 32, 32)
LATENT = Case(((1, 70), (4, 35), (1, 1)), 16, 1, 16, 64, 512, latent=True)
CASES = {
    # One KV head halves the interpreter's work, and no dtype changes where rows and keys lie.
    **{batch: replace(case, heads=4, kv_heads=1) for batch, case in BATCHES.items()},
    **{
        f"{batch}-{name}": replace(BATCHES[batch], heads=4, kv_heads=1, dtype=DTYPES[name])
        for batch in ("mixed", "window-inside-a-tile", "shared")
        for name in ("fp32", "bf16")
    },
    "sinks-window": Case(key_dim=64, value_dim=64, sinks=True, window=20, padding=(1, 2)),
    "sinks-unsplit": Case((*decoding(*[3] * 8), (20, 20)), 4, 2, 16, 32, 32, sinks=True),
    "sinks-in-parts": replace(LONG, sinks=True),
    "sinks-shared": replace(SHARED, sinks=True),
    "slopes": Case(heads=2, key_dim=32, value_dim=32, dtype=FP32, slopes=True),
    "slopes-in-parts": replace(LONG, slopes=True),
    "slopes-shared": replace(SHARED, slopes=True),
    "slopes-sinks-softcap-chunked": replace(SHARED, slopes=True, sinks=True, softcap=3.0, window=33, chunked=True),
    "latent": LATENT,
    "latent-128-heads": replace(LATENT, requests=((1, 20), (2, 5)), heads=128),
    "latent-odd-window": Case(((1, 300), (19, 270)), 6, 2, 16, 7, 13, window=90, latent=True),
    "latent-in-parts": replace(LONG, key_dim=16, latent=True, layout="unaligned"),
    "latent-shared": replace(SHARED, key_dim=16, latent=True),
    "latent-fp8-fp32": replace(LATENT, requests=((1, 40), (1, 18)), dtype=FP32, fp8=True),
    **{f"fp8-{name}": Case(heads=4, kv_heads=1, dtype=dtype, fp8=True) for name, dtype in DTYPES.items()},
    "fp8-odd-heads-window": Case(heads=6, key_dim=7, value_dim=13, window=20, fp8=True),
    "fp8-shared": replace(SHARED, fp8=True),
    "two-kv-heads-bf16": Case(dtype=BF16),
    "huge-scores": Case(spread=200.0),
    "contiguous-query": Case(layout="contiguous"),
    "fused-query": Case(layout="fused"),
    "unaligned-query": Case(layout="unaligned"),
    "past-element-2**31": Case(first_page=2**31 // (2 * 16 * 128)),
    "group-1-page-32": Case(((70, 97), *decoding(31, 32, 33)), 2, 2, 32, 64, 64),
    "group-7-head-80-page-32": Case(heads=14, page_size=32, key_dim=80, value_dim=80, dtype=FP32),
    "group-71": Case(((1, 70), (5, 20), (1, 3)), 71, 1, 16, 64, 64),
    "group-71-decode": Case(decoding(70, 3, 17), 71, 1, 16, 64, 64),
    "over-128-requests": Case((*decoding(*[2] * 129), (25, 25), (1, 3)), 3, 1, 16, 7, 13),
    # On a GPU, a request of over 512 tokens takes taller tiles.
    "long-prompt": Case((*decoding(70, 90), (515, 530)), 1, 1, 16, 16, 16, sinks=True, groups=((4, (0, 1)),)),
    **{
        f"odd-heads-{name}": Case(heads=3, kv_heads=1, key_dim=7, value_dim=13, dtype=dtype)
        for name, dtype in DTYPES.items()
    },
    "shared-softcap": Case(decoding(70, 90), key_dim=32, value_dim=32, softcap=3.0, groups=((4, (0, 1)),)),
    "wider-keys": Case(key_dim=192),
    "head-512-fp32": Case(heads=2, kv_heads=1, key_dim=512, value_dim=512, dtype=FP32),
    "head-512-fp16": Case(heads=2, kv_heads=1, key_dim=512, value_dim=512),
    "softcap-window-head-256": Case(heads=4, key_dim=256, value_dim=256, softcap=3.0, window=20),
    "softcap-50": Case(key_dim=32, value_dim=32, dtype=FP32, softcap=50.0, spread=4.0),
    "softcap-saturated": Case(key_dim=32, value_dim=32, dtype=FP32, softcap=0.05),
}


@pytest.fixture(params=IMPLEMENTATIONS)
def implementation(request):
    return load_implementation(request.param)


def dense_inputs(case):
    """For each request its queries, keys and values, each `[tokens, heads, dim]`."""
    generator = torch.Generator().manual_seed(0)

    def states(*shape, stored=True):
        return torch.randn(shape, generator=generator).to(FP8 if stored and case.fp8 else case.dtype)

    inputs = [
        (
            states(query_length, case.heads, case.query_dim, stored=False),
            states(length, case.kv_heads, case.key_dim),
            states(length, case.kv_heads, case.value_dim),
        )
        for query_length, length in case.requests
    ]
    for pages, (first, *others) in case.groups:
        for member in others:
            for part in (1, 2):
                inputs[member][part][: pages * case.page_size] = inputs[first][part][: pages * case.page_size]
    return inputs


def paged_result(kernels, device, case):
    """Scatter the inputs over shuffled pages of a pool of NaN, and attend to them."""
    queries, keys, values = zip(*dense_inputs(case), strict=True)
    query_lengths, lengths = torch.tensor(case.requests).T
    page_counts = (-(-lengths // case.page_size)).tolist()
    pages = sum(page_counts) + 3
    shape = case.kv_heads, case.page_size, case.key_dim, case.value_dim
    caches = nan_filled_cache(kernels, case.first_page, pages, *shape, keys[0].dtype, device)

    shuffled = case.first_page + torch.randperm(pages, generator=torch.Generator().manual_seed(1))
    # Past each context lie pages far outside the pool, on either side.
    table = torch.tensor([2**31 - 1, -(2**31)]).repeat(len(lengths), max(page_counts) // 2 + 1)
    for row, owned, *states in zip(table, shuffled[3:].split(page_counts), keys, values, strict=True):
        row[: len(owned)] = owned
        for cache, tokens in zip(caches, states, strict=True):
            positions = torch.arange(len(tokens))
            cache[owned[positions // case.page_size], :, positions % case.page_size] = tokens.to(device)

    spare_requests, spare_rows = case.padding
    query_lengths, lengths = (pad(values, (0, spare_requests)) for values in (query_lengths, lengths))
    shared, members, ends = torch.zeros_like(lengths), [], [0]
    for count, group in case.groups:
        table[list(group), :count], shared[list(group)] = table[group[0], :count].clone(), count * case.page_size
        members += group
        ends.append(len(members))
    for row, (query_length, length) in zip(table, case.requests, strict=True):
        row[: case.oldest_seen(length - query_length) // case.page_size] = shuffled[0]
    members = pad(torch.tensor(members, dtype=torch.long), (0, len(lengths) - len(members)))
    starts = torch.tensor([0, *query_lengths.cumsum(0)])
    rows = pad(torch.arange(len(table)).flip(0), (0, spare_requests))
    views = int32_views(
        starts, lengths, rows, table.flip(0), shared, members, torch.tensor(ends + ends[-1:] * 2), device=device
    )
    batch = AttentionBatch(*views[:4], int(query_lengths.max()), SharedPrefixes(*views[4:]) if case.groups else None)
    query = laid_out(pad(torch.cat(queries), (0, 0, 0, 0, 0, spare_rows), value=torch.nan), case.layout, device)
    sinks, slopes = case.per_head(device)
    output = kernels.paged_attention(
        query, *caches, batch, case.scale, case.window, case.softcap, chunked=case.chunked, sinks=sinks, slopes=slopes
    )
    return output[: starts[-1]].cpu()


def dense_result(case, *states):
    """One request's attention in fp64, by PyTorch's own function."""
    query, key, value = (tensor.double().transpose(0, 1) for tensor in states)
    key, value = (tensor.repeat_interleave(case.heads // case.kv_heads, 0) for tensor in (key, value))
    if case.latent:
        key = torch.cat((key, value), -1)
    past, positions = key.shape[1] - query.shape[1], torch.arange(key.shape[1])
    visible = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool).tril(past)
    if case.chunked:
        visible &= positions[past:, None] // case.window == positions // case.window
    elif case.window is not None:
        visible = visible.triu(past - case.window + 1)
    # It has no soft cap, but it adds its mask to the scores, so the mask can carry the difference.
    scores = query @ key.mT * case.scale
    capped = scores if case.softcap is None else case.softcap * torch.tanh(scores / case.softcap)
    mask = (capped - scores).masked_fill(~visible, -torch.inf)
    sinks, slopes = case.per_head(CPU)
    if case.slopes:
        mask += slopes.double()[:, None, None] * (positions - positions[past:, None])
    if case.sinks:
        key, value = pad(key, (0, 0, 0, 1)), pad(value, (0, 0, 0, 1))
        mask = torch.cat((mask, sinks.double()[:, None, None].expand(-1, query.shape[1], 1)), -1)
    return scaled_dot_product_attention(query, key, value, mask, scale=case.scale).transpose(0, 1)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_attention_matches_the_reference(implementation, case):
    kernels, device = implementation
    if kernels.__name__.endswith(".gpu") and device == CPU and case.dtype == BF16:
        pytest.skip("tl.dot is wrong in bf16 in Triton's interpreter")
    expected = paged_result(reference, CPU, replace(case, first_page=0))

    actual = paged_result(kernels, device, case)

    assert actual.is_contiguous()
    torch.testing.assert_close(actual, expected, rtol=TOLERANCE[case.dtype], atol=TOLERANCE[case.dtype])


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_reference_matches_dense_attention(case):
    expected = torch.cat([dense_result(case, *states) for states in dense_inputs(case)]).to(case.dtype)

    actual = paged_result(reference, CPU, case)

    torch.testing.assert_close(actual, expected, rtol=TOLERANCE[case.dtype], atol=TOLERANCE[case.dtype])


@pytest.mark.parametrize("dtype", [FP32, FP16], ids=["fp32", "fp16"])
def test_every_fp8_number_is_read_exactly_and_a_key_of_nan_shows(implementation, dtype):
    kernels, device = implementation
    numbers = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num()
    keys, values = nan_filled_cache(kernels, 0, 3, 1, 16, 16, 256, FP8, device)
    keys[:, 0, 0] = torch.tensor([[0], [0x7F], [0xFF]], dtype=torch.uint8).view(FP8)
    values[:, 0, 0] = numbers
    order = torch.arange(4)
    batch = AttentionBatch(*int32_views(order, torch.ones(3), order[:3], order[:, None], device=device), 1)

    output = kernels.paged_attention(torch.ones(3, 1, 16, dtype=dtype, device=device), keys, values, batch, 1.0).cpu()

    assert torch.equal(output[0, 0].float(), numbers)
    assert output[1:].isnan().all()
