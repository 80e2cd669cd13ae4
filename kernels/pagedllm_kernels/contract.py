"""What every implementation of the kernels provides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

if TYPE_CHECKING:
    from pagedllm_kernels.program import Decoder, Program

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FP8 = torch.float8_e4m3fn  # for caches and quantised weights
MAX_HEAD_DIM = 512


class SharedPrefixes(NamedTuple):
    """Groups of requests, each with one query token, whose contexts start with the same whole pages.

    It is a hint: a kernel may attend to a group's prefix once for all its members, through any one's page
    table, or ignore it. A member has at least one token past the prefix. Trailing groups may be empty.
    """

    lengths: Tensor  # [requests], tokens in each one's shared prefix; 0 outside any group
    members: Tensor  # [requests], group by group; what lies past the last group means nothing
    starts: Tensor  # [groups + 1], places in `members`


@dataclass(frozen=True, slots=True)
class AttentionBatch:
    """Where the requests of one step lie, in the packed row and in the pool.

    Request `i` owns rows `query_starts[i]:query_starts[i + 1]`. They are the last of its `context_lengths[i]`
    tokens, whose pages are `page_table[table_rows[i]]`. The tensors are int32, contiguous and on the pool's
    device, but may be views at any offset into one buffer.

    A step may be padded to fit a graph: trailing requests may own no row, and rows past the last request's
    belong to none. Their results may be anything, NaN included, and reach no other row.
    """

    query_starts: Tensor  # [requests + 1]
    context_lengths: Tensor  # [requests]
    table_rows: Tensor  # [requests]
    # [any, pages]. Entries past a request's context may hold anything, and those that its window has passed name
    # some page of the cache, whatever that holds.
    page_table: Tensor
    max_query_length: int  # a bound that the host knows, so that no launch waits for the device
    shared: SharedPrefixes | None = None


class Layout(NamedTuple):
    """Where one layer's keys and values go, and where it finds them. A step's layouts differ only in their pages."""

    slots: Tensor  # as `write_kv` takes them
    batch: AttentionBatch


class Adapter(NamedTuple):
    """It adds `scale * (x @ down.T @ up.T + bias)` to the rows that have its `number`. Its rank may be anything."""

    down: Tensor  # [rank, depth], contiguous and in one of `DTYPES`, as are the others
    up: Tensor  # [columns, rank]
    scale: float
    bias: Tensor | None = None
    number: int = 0
    # DoRA's, fp32 `[columns]`. Those rows' sum so far is multiplied by these: the weight's product, the earlier
    # adapters and this one, but not the linear's own bias.
    gains: Tensor | None = None
    pinned: bool = False  # its tensors are not the user's, so their memory is never replaced


class ScaleCodes(NamedTuple):
    """Scales that are themselves quantised. With `i` counting through all of them, which are uint8:

    scale `i` is `table[scales[i]] * factors[i // 256] + offset`. These three are contiguous fp32.
    """

    table: Tensor  # [256]
    factors: Tensor
    offset: Tensor  # one number


class Quantisation(NamedTuple):
    """How a `Linear`'s weight holds codes. Only its bytes count, not its shape or dtype.

    The codes lie as `[columns, depth]` with no gaps. Weight `[c, k]` is `(number - zero) * scale` in fp32, with the
    scale and zero at `[c // group_columns, k // group]`. A code's number goes by `codes`:

    - "int8": a signed byte.
    - "uint8": an unsigned byte, less 128.
    - "fp8": a byte of `FP8`.
    - "uint4": four bits, less 8. Of a byte's two codes, the low half comes first.
    - "table4": four bits, as a place in `table`. The *high* half comes first.

    Only "int8", "uint8" and "uint4" may have `zeros`, and then `group_columns` is 1. For "int8" they are int8, laid out
    as the scales are. For the other two they are codes like the weight's, packed along the *columns* into int32
    `[ceil(columns / n), depth // group]`, `n` being 4 or 8: that of `[c, g]` is in word `[c // n, g]`, at bit
    `c % n * 32 // n`.
    """

    codes: Literal["int8", "uint8", "fp8", "uint4", "table4"]
    columns: int
    depth: int
    # `ceil(columns / group_columns) * (depth // group)` of them, in any shape. Contiguous, as are the other tensors,
    # and in one of `DTYPES` unless there are `scale_codes`.
    scales: Tensor
    group: int  # it divides the depth, and its codes fill a multiple of 16 bytes
    group_columns: int = 1
    zeros: Tensor | None = None
    table: Tensor | None = None  # fp32 [16]
    scale_codes: ScaleCodes | None = None  # only with "table4"

    @property
    def bits(self) -> int:
        return 4 if self.codes in ("uint4", "table4") else 8


class Linear(NamedTuple):
    """Contiguous, a multiple of 16 deep, and in one of `DTYPES` unless it is quantised.

    The tensors are the user's: never copy them.
    """

    weight: Tensor  # [columns, depth], or if it is `transposed`, [depth, columns]
    bias: Tensor | None  # in the weight's dtype, or if that is quantised, in any of `DTYPES`
    transposed: bool = False  # then it is not quantised, and its columns are a multiple of 16
    adapters: tuple[Adapter, ...] = ()
    quantisation: Quantisation | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The columns and depth."""
        if self.quantisation is not None:
            return self.quantisation.columns, self.quantisation.depth
        outer, inner = self.weight.shape
        return (inner, outer) if self.transposed else (outer, inner)


class Experts(NamedTuple):
    """A stack of linears, held as `Linear` is. Both their depth and their columns are multiples of 16."""

    weight: Tensor  # [experts, columns, depth], or if it is `transposed`, [experts, depth, columns]
    bias: Tensor | None  # [experts, columns]
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        """The experts, columns and depth."""
        count, outer, inner = self.weight.shape
        return (count, inner, outer) if self.transposed else (count, outer, inner)


class Kernels(Protocol):
    """One implementation. A slot that no token was written to may hold NaN, and never reaches a result."""

    __name__: str

    @property
    def WAITING(self) -> frozenset[str]:
        """The operations that make the host wait for the device, and so cannot be part of a CUDA graph.

        On a GPU, the others reach caches and the sampler's tables only through their cells.
        """

    @property
    def Decoder(self) -> "Callable[[Program, bool], Decoder]":
        """From a program, and whether it is to be invariant."""

    def new_cache(
        self,
        pages: int,
        kv_heads: int,
        page_size: int,
        key_dim: int,
        value_dim: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> tuple[Tensor, Tensor]:
        """Uninitialised keys and values, each `[pages, kv_heads, page_size, dim]`.

        The strides are the implementation's own, and its other functions rely on them. `page_size` is a
        power of two, at least 16. `dtype` is one of `DTYPES`, or `FP8`. Each tensor starts its storage, and any
        other view of the same shape, save for the number of pages, and strides will do for it, if it is aligned
        as a page is.
        """

    def write_kv(self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
        """Store `key` and `value`, `[tokens, kv_heads, dim]` with any strides, in the cache's dtype.

        `slots` is int32 `[tokens]`: page * page_size + offset in the page. A token whose slot is negative is skipped.
        In `FP8`, a finite number is rounded to the nearest that there is, so it saturates at 448.
        Infinity becomes NaN.

        A head's value that is not finite is stored as zeros, and its key as NaN. Later tokens get NaN either
        way. But earlier ones, whose pages others may share, mask a score and only multiply a value by zero.
        """

    def paged_attention(
        self,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        batch: AttentionBatch,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
        *,
        chunked: bool = False,
        sinks: Tensor | None = None,
        slopes: Tensor | None = None,
    ) -> Tensor:
        """Causal attention of `query`, `[tokens, heads, key_dim]` with any strides. Returns contiguous
        `[tokens, heads, value_dim]` in its dtype, which is the cache's unless that is `FP8`.

        Query head `h` reads KV head `h // (heads // kv_heads)`. With a `window`, a token sees itself and the
        `window - 1` before it; or, if it is `chunked`, those before it whose `position // window` is its own.
        With a `softcap`, a scaled score `s` becomes `softcap * tanh(s / softcap)`.

        `sinks` and `slopes` are contiguous fp32 `[heads]`. A sink is one more score in the softmax, with no value.
        A slope, times the distance from the query back to the key, is taken from each score (ALiBi).

        A query that is `key_dim + value_dim` wide is *latent*: the rest of it multiplies the values, which so serve
        as the rest of the keys. `MAX_HEAD_DIM` bounds each of the two parts.
        """

    def linear(self, x: Tensor, part: Linear, invariant: bool = False, adapters: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias` for `x` of `[..., depth]`, in its dtype, which may differ from the weight's.

        If it is `invariant`, a row's bits do not depend on the other rows, or on how many there are.
        `adapters` is contiguous int32, with a small number for each row, not negative. Without it, all are zero.
        """

    def expert_linear(self, x: Tensor, choices: Tensor, part: Experts) -> Tensor:
        """Each token through each expert that it chose: contiguous `[tokens, chosen, columns]`, in the dtype of `x`.

        `choices` is int64 `[tokens, chosen]`. `x` is `[tokens, chosen, depth]`, or `[tokens, 1, depth]` to give all
        of a token's experts the same row. A choice that names no expert gives zeros, whatever its row holds.
        """

    def sample(self, logits: Tensor, draws: Tensor, marks: Tensor, allowed: Tensor) -> Tensor:
        """An int32 token, or `NO_TOKEN`, for each row of `logits`, `[rows, vocab]`, which is left as it was.

        `draws` is contiguous int32 `[rows, DRAW_WIDTH]`, laid out as in `draws.py`. `marks` is int32
        `[seats, tokens + BIASES]`, and `allowed` is uint8 `[any, bytes]`, with a bit for each token, lowest first. Both
        are contiguous and start their storage. A token beyond them has the mark zero, and is not allowed.
        """

    def checksums(self, parts: Sequence[Tensor]) -> Tensor:
        """An int64 for each of `parts`, which are contiguous bytes, `[count]`, on one device.

        Each is read once as 64-bit words, with zeros after its end. Word `n`, from 1, has `n * GAP` added to it, and
        the products of the sums' halves are added up. So any change, a swap too, is missed once in 2**32 at worst.
        """
