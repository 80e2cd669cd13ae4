"""From a program's steps to instructions.

Each heavy step needs its inputs whole, and in a certain dtype. The generated kernel that computes a value stores it in
every dtype that is asked for. What it does not compute, such as the values on their way to the cache, it passes on.
"""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from pagedllm_kernels.gpu.instructions import (
    Attention,
    ExpertProjection,
    GatedProjection,
    Instruction,
    Joining,
    Projection,
    Recurrence,
    Register,
    Rows,
    TorchCall,
)
from pagedllm_kernels.gpu.rowwise.form import Form, Heads
from pagedllm_kernels.gpu.rowwise.kernel import kernel_of
from pagedllm_kernels.program import (
    Attend,
    Call,
    Convolve,
    DeltaRule,
    ExpertProduct,
    Map,
    Product,
    Program,
    RowOp,
    Rowwise,
    Step,
    Value,
    reads,
)

_GATES = ("silu", "gelu_tanh")


class Lowered(NamedTuple):
    inputs: list[Register]
    instructions: list[Instruction]
    outputs: list[Register]


def lower(program: Program) -> Lowered:
    lowering = _Lowering(program)
    inputs = [lowering.new(value, value.dtype) for value in program.inputs]
    steps = list(reversed(program.steps))
    while steps:
        step = steps.pop()
        if steps and lowering.add_gated(step, steps[-1]):
            steps.pop()
        else:
            lowering.add(step)
    outputs = [lowering.whole(value, value.dtype) for value in program.outputs]
    needed = [each for each in lowering.instructions if isinstance(each, Instruction) or each.stores or each.heads]
    return Lowered(inputs, [each if isinstance(each, Instruction) else each.finished() for each in needed], outputs)


@dataclass
class _Draft:
    """A generated kernel, to which later steps may still add results."""

    ops: tuple[RowOp, ...] = ()
    operands: dict[Value, Register] = field(default_factory=dict)
    stores: list[tuple[Value, Register]] = field(default_factory=list)
    heads: Heads | None = None
    attention: int = 0

    def finished(self) -> Rows:
        split = tuple(value for value, register in self.operands.items() if register.split)
        form = Form(tuple(self.operands), split, self.ops, tuple(value for value, _ in self.stores), self.heads)
        writes = [register for _, register in self.stores]
        kind = Joining if form.operands == split == form.stores and not form.heads else Rows
        return kind(
            *(list(self.operands.values()), writes, form, kernel_of(form.general())),
            *(list(form.settings().values()), [register.dtype for register in writes], self.attention),
        )


class _Lowering:
    def __init__(self, program: Program) -> None:
        self.instructions: list[Instruction | _Draft] = []
        self._registers: dict[Value, list[Register]] = {}
        self._count = self._attentions = 0
        self._drafts: dict[Value, _Draft] = {}  # that compute each
        self._foreign = set(program.inputs)  # the values whose memory is not ours
        self._readers = Counter([*program.outputs, *(value for step in program.steps for value in reads(step))])

    def new(self, value: Value, dtype: torch.dtype, split: bool = False) -> Register:
        self._count += 1
        self._registers.setdefault(value, []).append(Register(self._count, dtype, split))
        return self._registers[value][-1]

    def whole(self, value: Value, dtype: torch.dtype) -> Register:
        for register in self._registers.get(value, ()):
            if register.dtype == dtype and not register.split:
                return register
        draft = self._drafts.get(value) or self._last_draft()
        self._read(draft, value)
        draft.stores.append((value, self.new(value, dtype)))
        return draft.stores[-1][1]

    def add(self, step: Step) -> None:
        self._readers.subtract(reads(step))
        match step:
            case Rowwise(ops, _):
                draft = _Draft(ops)
                for value in reads(step):
                    self._read(draft, value)
                self._drafts |= {op.out: draft for op in ops}
                self.instructions.append(draft)
            case Product(outs, x, parts):
                given = self.whole(x, _arithmetic(step))
                # The results lie end to end, so an odd width would spoil the alignment of those after it.
                pairs = sorted(zip(outs, parts, strict=True), key=lambda pair: pair[0].width % 8 != 0)
                results = [self.new(out, given.dtype, split=True) for out, _ in pairs]
                self.instructions.append(Projection([given], results, [part for _, part in pairs]))
            case ExpertProduct(out, x, choices, _):
                inputs = [self.whole(x, out.dtype), self.whole(choices, torch.int64)]
                self.instructions.append(ExpertProjection(inputs, [self.new(out, out.dtype)], step))
            case Attend():
                self._add_attention(step)
            case Convolve() | DeltaRule():
                inputs = [self.whole(value, value.dtype) for value in reads(step)]
                like = step.x if isinstance(step, Convolve) else step.value
                self.instructions.append(Recurrence(inputs, [self.new(step.out, like.dtype)], step))
            case Call(outs, values, _, _):
                inputs = [self.whole(value, value.dtype) for value in values]
                copied = [self._readers[each] > 0 or each in self._foreign or values.count(each) > 1 for each in values]
                self._foreign.update(outs)
                self.instructions.append(TorchCall(inputs, [self.new(out, out.dtype) for out in outs], step, copied))

    def add_gated(self, step: Step, after: Step) -> bool:
        """Both in one instruction, if they are gate and up, and then only their activation."""
        match step, after:
            case Product(outs, x, (_, _) as parts), Rowwise((Map(gate, name, (a,)), Map(out, "mul", factors)), kept):
                others = [each for each in outs if each != a]
                if name not in _GATES or len(others) != 1 or set(factors) != {gate, *others} or kept != (out,):
                    return False
                if any(self._readers[each] > 1 for each in outs):
                    return False
                self._readers.subtract([x])
                given, ordered = self.whole(x, _arithmetic(step)), parts if a == outs[0] else parts[::-1]
                self.instructions.append(GatedProjection([given], [self.new(out, given.dtype)], ordered, name))
                return True
        return False

    def _add_attention(self, step: Attend) -> None:
        query = self.whole(step.query, step.dtype)
        if step.key is not None and step.value is not None:
            draft = self._last_draft()
            self._read(draft, step.key)
            self._read(draft, step.value)
            draft.heads = Heads(step.key, step.value, step.value.width * step.heads // step.out.width)
            draft.attention = self._attentions
        self.instructions.append(Attention([query], [self.new(step.out, step.dtype)], step, self._attentions))
        self._attentions += 1

    def _last_draft(self) -> _Draft:
        if not self.instructions or not isinstance(draft := self.instructions[-1], _Draft):
            self.instructions.append(draft := _Draft())
        return draft

    def _read(self, draft: _Draft, value: Value) -> None:
        if value not in self._drafts:
            draft.operands[value] = self._registers[value][0]
        elif self._drafts[value] is not draft:
            draft.operands[value] = self.whole(value, value.dtype)


def _arithmetic(step: Product) -> torch.dtype:
    """Stock's linear takes its input in its result's dtype, under autocast too. The kernel converts the weight."""
    return functools.reduce(torch.promote_types, (out.dtype for out in step.outs))
