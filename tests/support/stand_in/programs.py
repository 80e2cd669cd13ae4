"""A program as a graph sees it: each `Call` as torch's own operations, and what lies between as one launch."""

import itertools

import torch

from pagedllm_kernels import cpu
from pagedllm_kernels.program import Attend, Call, Program, reads, writes


class Decoder:
    def __init__(self, launched, program, invariant=False):
        """`launched` makes a function as opaque as a launch."""
        self._program, self._pieces, done = program, [], 0
        for is_call, group in itertools.groupby(program.steps, lambda step: isinstance(step, Call)):
            steps = tuple(group)
            done += len(steps)
            if is_call:
                self._pieces += [(step, None) for step in steps]
                continue
            own = [value for step in steps for value in writes(step)]
            inputs = [program.inputs[0], *(value for step in steps for value in reads(step) if value not in own)]
            later = {*program.outputs, *(value for step in program.steps[done:] for value in reads(step))}
            piece = Program(tuple(dict.fromkeys(inputs)), steps, tuple(value for value in own if value in later))
            self._pieces.append((piece, launched(cpu.Decoder(piece, invariant).run, True)))

    def pays(self, hidden):
        return True

    def run(self, inputs, context):
        values, taken = dict(zip(self._program.inputs, inputs, strict=True)), slice(0)
        for piece, run in self._pieces:
            given = [values[value] for value in piece.inputs]
            if run is None:
                results = piece.function(*(each.clone(memory_format=torch.contiguous_format) for each in given))
                values |= {out: result.to(out.dtype) for out, result in zip(piece.outs, results, strict=True)}
                continue
            taken = slice(taken.stop, taken.stop + sum(isinstance(step, Attend) for step in piece.steps))
            # Between its kernels, a GPU keeps values in torch's memory: at least one kernel's input and its result.
            widest = max(value.width * value.dtype.itemsize for step in piece.steps for value in writes(step))
            _between = torch.empty(2 * len(given[0]) * widest, dtype=torch.uint8)
            results = run(given, context._replace(layouts=context.layouts[taken], caches=context.caches[taken]))
            values |= zip(piece.outputs, results, strict=True)
        return [values[value] for value in self._program.outputs]
