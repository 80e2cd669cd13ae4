"""A run of layers as data: steps on values that have one row for each token.

A value is written by one op or step, before any reads it. Arithmetic is fp32, whatever the dtypes. Integers and truth
values are held as numbers too, so they are exact up to 2**24.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pagedllm_kernels.contract import Experts, Layout, Linear

# `gelu_tanh` is GELU's tanh form. A comparison gives 0 or 1. `maximum` and `minimum` pass NaN on.
UNARY = ("copy", "exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid", "silu", "gelu", "gelu_tanh", "softplus", "floor")
BINARY = ("add", "sub", "mul", "div", "maximum", "minimum", "less", "equal")
# Besides these, `where` gives its second operand where its first is not zero, and else its third.


class Value(NamedTuple):
    """`[tokens, width]`."""

    number: int
    width: int
    dtype: torch.dtype  # as stock holds it. Between steps it may be kept in this, or in fp32.


class Map(NamedTuple):
    """Column by column. The values have the result's width, and there may be none."""

    out: Value
    name: str
    operands: tuple[Value | float, ...]


class Load(NamedTuple):
    """The same row for every token: all of `tensor`, which is contiguous, the user's, and in one of `DTYPES`."""

    out: Value
    tensor: Tensor


class Run(NamedTuple):
    """So many columns of a `Pick`'s source number `source`, from `start` on, `step` apart. The step may be zero."""

    source: int
    start: int
    step: int
    length: int


class Pick(NamedTuple):
    """The runs, end to end. Every view, join and broadcast is one of these."""

    out: Value
    sources: tuple[Value, ...]
    runs: tuple[Run, ...]


class Reduce(NamedTuple):
    """Each column of the result is the "sum" or the "max" of a run of `x.width // out.width` columns."""

    out: Value
    name: str
    x: Value


class Top(NamedTuple):
    """In each of so many equal `groups` of columns: the places of the largest, largest first.

    Of equals, the earlier comes first, as in torch on a GPU. The CPU's kernels follow torch's order on a CPU instead.
    NaN counts as minus infinity, so the places are always distinct and inside.
    """

    out: Value
    x: Value
    groups: int


class Take(NamedTuple):
    """In each group: the columns of `x` at `places`. A place outside the group counts as the nearest inside."""

    out: Value
    x: Value
    places: Value
    groups: int


class Put(NamedTuple):
    """In each group: `x`, with `values` at `places`. A place outside is ignored, and the last of equal ones counts."""

    out: Value
    x: Value
    places: Value
    values: Value
    groups: int


RowOp = Map | Load | Pick | Reduce | Top | Take | Put


class Rowwise(NamedTuple):
    """All that lies between two other steps. Each token's row is computed alone."""

    ops: tuple[RowOp, ...]
    outs: tuple[Value, ...]  # those that are read after this step


class Product(NamedTuple):
    """One input through one or more linears."""

    outs: tuple[Value, ...]
    x: Value
    parts: tuple[Linear, ...]


class ExpertProduct(NamedTuple):
    """`Kernels.expert_linear`. `x` holds one row of the experts' depth, or one for each choice."""

    out: Value
    x: Value
    choices: Value
    part: Experts


class Attend(NamedTuple):
    """`Kernels.write_kv`, unless it has no key and value, and then `Kernels.paged_attention`.

    It takes the context's next layout and cache, whose shape gives the widths of the heads.
    """

    out: Value
    query: Value
    key: Value | None
    value: Value | None
    heads: int
    dtype: torch.dtype  # of its operands, which is the cache's unless that is fp8
    scale: float
    window: int | None = None
    softcap: float | None = None
    chunked: bool = False
    sinks: Tensor | None = None  # contiguous `[heads]`, in one of `DTYPES`
    slopes: Tensor | None = None


StateName = tuple[str, int]  # a recurrent module, and a place among its states


class Convolve(NamedTuple):
    """A causal convolution of each column with its own row of `weight`, contiguous `[width, 1, taps]`.

    Its state is `[seats + 1, width, at least taps - 1]`: each request's last inputs, oldest first.
    """

    out: Value
    x: Value
    weight: Tensor
    bias: Tensor | None
    state: StateName


class DeltaRule(NamedTuple):
    """The gated delta rule, on a state `S` of `[seats + 1, heads, key_dim, value_dim]`. For each token and head:

    `S *= decay[:, None]`, then `S += outer(key, rate * (value - key @ S))`, and the result is `query @ S`.
    """

    out: Value
    query: Value  # heads * key_dim wide, as is the key
    key: Value
    value: Value
    decay: Value  # one for each head, or for each of the key's columns
    rate: Value  # one for each head
    state: StateName


class Call(NamedTuple):
    """What the vocabulary lacks runs as torch. It gets a contiguous tensor for each input, in the value's dtype.

    It may write to those. It returns one for each of `outs`, `[tokens, width]`, with any strides.
    """

    outs: tuple[Value, ...]
    inputs: tuple[Value, ...]
    function: Callable[..., Sequence[Tensor]]
    name: str


Step = Rowwise | Product | ExpertProduct | Attend | Convolve | DeltaRule | Call


class Program(NamedTuple):
    inputs: tuple[Value, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Value, ...]  # the steps write each of them


class Context(NamedTuple):
    """What one of the engine's steps gives a program besides its inputs."""

    layouts: Sequence[Layout]  # one for each `Attend`, in order. Equal ones are the same object.
    caches: Sequence[tuple[Tensor, Tensor]]
    # For recurrent steps. A request's seat is its `table_rows`. One that owns no row leaves its state alone.
    requests: Layout
    states: Callable[[StateName], Tensor]
    adapters: Tensor | None = None  # as `Kernels.linear` takes them


class Decoder(Protocol):
    """A program, lowered for one device. If it is invariant, a row's bits depend on its own request's tokens alone.

    It holds the weight tensors, not their memory, which it looks up at each step.
    """

    def pays(self, hidden: Tensor) -> bool:
        """Whether it beats the layers' own code on this first input. It always does if it is invariant."""

    def run(self, inputs: Sequence[Tensor], context: Context) -> list[Tensor]:
        """The outputs, in their values' dtypes. The inputs, `[tokens, width]` in any strides, are left as they were."""


def reads(step: Step | RowOp) -> list[Value]:
    """The values that it needs from before it."""
    if isinstance(step, Rowwise):
        own = {op.out for op in step.ops}
        return list(dict.fromkeys(value for op in step.ops for value in reads(op) if value not in own))
    fields = (item for field in step[1:] for item in (field if type(field) is tuple else (field,)))
    return [item for item in fields if type(item) is Value]


def writes(step: Step | RowOp) -> tuple[Value, ...]:
    return step.outs if isinstance(step, Rowwise | Product | Call) else (step.out,)


def tensors_of(part: object) -> list[Tensor]:
    """The user's tensors in a program, a step or a weight, each once."""
    found: dict[int, Tensor] = {}
    pending = [part]
    while pending:
        if isinstance(item := pending.pop(), Tensor):
            found[id(item)] = item
        elif isinstance(item, tuple) and not isinstance(item, Value | Pick | Map):
            pending += reversed(item)
    return list(found.values())
