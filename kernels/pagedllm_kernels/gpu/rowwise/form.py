"""What a generated kernel does, apart from its weights and constants. Equal layers have equal forms."""

from typing import Any, NamedTuple

import torch

from pagedllm_kernels.program import Load, Map, Pick, RowOp, Value


class Heads(NamedTuple):
    """Keys and values to be written to a cache."""

    key: Value
    value: Value
    kv_heads: int


class Form(NamedTuple):
    operands: tuple[Value, ...]  # each is `[tokens, width]`, unless it is split
    split: tuple[Value, ...]  # those that come from `project`
    ops: tuple[RowOp, ...]
    stores: tuple[Value, ...]  # a value is here once for each dtype that it is needed in
    heads: Heads | None

    def general(self) -> "Form":
        """With its values numbered from zero, and no dtypes, tensors or constants, which are the kernel's arguments."""
        values = [*self.operands, *(op.out for op in self.ops)]
        renamed = {value: Value(number, value.width, torch.float32) for number, value in enumerate(values)}

        def rename(item: Any) -> Any:
            match item:
                case Value():
                    return renamed[item]
                case Load(out, _):
                    return Load._make((renamed[out], None))
                case Map(out, name, operands):
                    blank = tuple(renamed[each] if isinstance(each, Value) else 0.0 for each in operands)
                    return Map(renamed[out], name, blank)
                case Pick(out, sources, runs):  # there may be thousands of runs, and they name no value
                    return Pick(renamed[out], rename(sources), runs)
            return getattr(item, "_make", tuple)(map(rename, item)) if isinstance(item, tuple) else item

        general: Form = rename(self)
        return general

    def settings(self) -> dict[str, Any]:
        """The weights and constants, by their names in the source."""
        found: dict[str, Any] = {}
        for op in self.ops:
            if isinstance(op, Load):
                found[f"weight{op.out.number}"] = op.tensor
            elif isinstance(op, Map):
                for place, each in enumerate(op.operands):
                    if not isinstance(each, Value):
                        found[f"constant{op.out.number}_{place}"] = float(each)
        return found
