"""Running a program. It comes back to Python only for a `Call`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pagedllm_kernels.cpu.holding import Weights
from pagedllm_kernels.cpu.launches import Launches, Variable
from pagedllm_kernels.cpu.lowering import Lowering
from pagedllm_kernels.cpu.prefixes import Plan
from pagedllm_kernels.program import Context, Product, Program, Step, tensors_of


class Decoder:
    def __init__(self, program: Program, invariant: bool = False) -> None:
        self._program = program  # its kernels are always invariant
        self._weights = Weights(tensors_of(tuple(map(_without_adapters, program.steps))))
        self._lowerings: dict[object, Lowering] = {}

    def pays(self, hidden: Tensor) -> bool:
        return True

    def run(self, inputs: Sequence[Tensor], context: Context) -> list[Tensor]:
        _held, addresses = self._weights.hold()
        kind = next(((keys.shape[2], keys.dtype) for keys, _ in context.caches), None)
        if (lowering := self._lowerings.get(kind)) is None:
            lowering = self._lowerings[kind] = Lowering(self._program, self._weights.tensors, context)

        tokens, threads, batch = len(inputs[0]), torch.get_num_threads(), context.requests.batch
        variables = np.zeros(lowering.space.variables, np.int64)
        own = torch.empty(threads * lowering.own_bytes, dtype=torch.uint8, device="cpu")
        given = [variables.ctypes.data, tokens, threads, own.data_ptr(), lowering.own_bytes]
        given += batch.query_starts.data_ptr(), batch.table_rows.data_ptr(), len(batch.table_rows)
        _adapters, grouping = lowering.sites.group(context.adapters, tokens)
        given += grouping
        layouts = {id(layout): layout for layout in context.layouts}
        plans = {key: Plan(layout.batch, tokens, *lowering.largest) for key, layout in layouts.items()}
        for (keys, values), layout in zip(context.caches, context.layouts, strict=True):
            given += keys.data_ptr(), values.data_ptr(), layout.slots.data_ptr(), *plans[id(layout)].arguments
        given += addresses
        variables[: len(given)] = given
        others = [(variable, tensor.data.float()) for variable, tensor in lowering.widened]
        others += [(variable, context.states(name)) for name, variable in lowering.states.items()]
        for variable, tensor in others:
            variables[variable.number] = tensor.data_ptr()
        memory = lowering.space.allocate(tokens, variables)

        def rows(variable: Variable, width: int) -> Tensor:
            return memory.as_strided((tokens, width), (width, 1), (variables.item(variable.number) - start) // 4)

        start = memory.data_ptr()
        for variable, value, tensor in zip(lowering.inputs, self._program.inputs, inputs, strict=True):
            rows(variable, value.width).copy_(tensor)
        for piece in lowering.pieces:
            if isinstance(piece, Launches):
                piece.run(variables)
                continue
            call, taken = piece.call, zip(piece.inputs, piece.call.inputs, strict=True)
            results = call.function(*(rows(place, value.width).to(value.dtype, copy=True) for place, value in taken))
            for variable, value, result in zip(piece.outs, call.outs, results, strict=True):
                rows(variable, value.width).copy_(result)
        outputs = zip(lowering.outputs, self._program.outputs, strict=True)
        return [rows(variable, value.width).to(value.dtype, copy=True) for variable, value in outputs]


def _without_adapters(step: Step) -> Step:
    """Theirs are looked up only in a step that uses them."""
    if not isinstance(step, Product):
        return step
    return step._replace(parts=tuple(part._replace(adapters=()) for part in step.parts))
