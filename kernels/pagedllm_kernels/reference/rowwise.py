"""A program's ops on rows, in fp32."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from pagedllm_kernels.program import Load, Map, Pick, Put, Reduce, RowOp, Take, Top, Value

_MAPS: dict[str, Callable[..., Tensor]] = {
    "copy": torch.clone,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "softplus": functional.softplus,
    "equal": torch.eq,
    "where": lambda condition, yes, no: torch.where(condition != 0, yes, no),
}


def compute(op: RowOp, values: dict[Value, Tensor], like: Tensor) -> Tensor:
    """The result of `op` on `values`. `like` has a row for each token, on their device."""
    tokens = len(like)

    def grouped(value: Value, groups: int) -> Tensor:
        return values[value].float().unflatten(1, (groups, -1))

    match op:
        case Map(out, name, operands):
            full = functools.partial(torch.full, (tokens, out.width), dtype=torch.float32, device=like.device)
            given = [values[each].float() if isinstance(each, Value) else full(each) for each in operands]
            return (_MAPS.get(name) or getattr(torch, name))(*given).float()
        case Load(_, tensor):
            return tensor.detach().float().view(1, -1).expand(tokens, -1)
        case Pick(_, sources, runs):
            starts = [sum(source.width for source in sources[:number]) for number in range(len(sources))]
            columns = [starts[run.source] + run.start + run.step * n for run in runs for n in range(run.length)]
            return torch.cat([values[source].float() for source in sources], 1)[:, columns]
        case Reduce(out, name, x):
            return grouped(x, out.width).sum(2) if name == "sum" else grouped(x, out.width).amax(2)
        case Top(out, x, groups):
            scores = grouped(x, groups).nan_to_num(-math.inf, math.inf, -math.inf)
            return scores.argsort(dim=2, descending=True, stable=True)[..., : out.width // groups].flatten(1).float()
        case Take(_, x, places, groups):
            inside = grouped(places, groups).nan_to_num().clamp(0, x.width // groups - 1)
            return grouped(x, groups).gather(2, inside.long()).flatten(1)
        case Put(_, x, places, new, groups):
            result, every = grouped(x, groups), torch.arange(x.width // groups, device=like.device)
            for place, value in zip(grouped(places, groups).split(1, 2), grouped(new, groups).split(1, 2), strict=True):
                result = torch.where(every == place, value, result)
            return result.flatten(1)
