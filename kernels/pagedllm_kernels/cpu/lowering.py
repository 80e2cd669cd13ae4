"""A program as launches, with a variable for each address and size that a step of the engine gives."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from pagedllm_kernels.cpu import rowwise
from pagedllm_kernels.cpu.adapter_rows import Grouping, Sites
from pagedllm_kernels.cpu.attention import Scoring, attention_ops
from pagedllm_kernels.cpu.cache import Shape, write_kv_op
from pagedllm_kernels.cpu.experts import expert_stages
from pagedllm_kernels.cpu.instructions import Instructions
from pagedllm_kernels.cpu.launches import Argument, Launches, Op, Variable
from pagedllm_kernels.cpu.prefixes import Plan
from pagedllm_kernels.cpu.products import linear_stages
from pagedllm_kernels.cpu.recurrent import convolve_op, delta_rule_op
from pagedllm_kernels.cpu.workspace import Workspace
from pagedllm_kernels.program import (
    Attend,
    Call,
    Context,
    Convolve,
    DeltaRule,
    ExpertProduct,
    Product,
    Program,
    Rowwise,
    StateName,
    Step,
    reads,
    writes,
)

# The first variables. Each attention's cache, slots and plan follow, and then each weight.
FIXED, FOR_AN_ATTENTION = 11, 3 + Plan.SIZE
_VARIABLES, _TOKENS, _THREADS, _OWN, _OWN_BYTES, _STARTS, _SEATS, _REQUESTS, *_GROUPING = map(Variable, range(FIXED))


class Break(NamedTuple):
    """Between two runs of launches."""

    call: Call
    inputs: list[Variable]
    outs: list[Variable]


class Lowering:
    def __init__(self, program: Program, weights: Sequence[Tensor], context: Context) -> None:
        """It holds for any context with the same kinds of caches and states."""
        first_weight = FIXED + FOR_AN_ATTENTION * len(context.caches)
        self._weights = {id(weight): Variable(first_weight + index) for index, weight in enumerate(weights)}
        self.space = Workspace(first_weight + len(weights))
        self.sites = Sites(Grouping(*_GROUPING))
        self.states: dict[StateName, Variable] = {}
        self.widened: list[tuple[Variable, Tensor]] = []  # small weights that a kernel takes in fp32 only
        self._shapes: list[Shape] = []
        self.instructions: list[Instructions] = []
        self._places = {value: self.space.take(value.width) for value in program.inputs}
        self.inputs = list(self._places.values())
        operands = [reads(step) for step in program.steps]
        last_reader = {value: index for index, values in enumerate(operands) for value in values}
        stages: list[list[Op] | Break] = []
        for index, step in enumerate(program.steps):
            self._borrowed: list[Variable] = []
            stages += self._stages(step, context)
            ended = {each for each in (*operands[index], *writes(step)) if last_reader.get(each, index) == index}
            self._borrowed += [
                self._places.pop(value)
                for value in sorted(ended - set(program.outputs), key=lambda value: value.number)
            ]
            for variable in self._borrowed:
                self.space.give_back(variable)
        self.sites.close()
        self.outputs = [self._places[value] for value in program.outputs]
        self.own_bytes = max((each.own_bytes for each in self.instructions), default=0)
        self.pieces = list(_pieces(stages))
        # What a plan must be made for, to serve every attention.
        sizes = [(shape.heads, -shape.kv_heads, shape.value_row) for shape in self._shapes]
        self.largest = [abs(max(each)) for each in zip(*sizes, strict=True)]

    def _weight(self, tensor: Tensor) -> Variable:
        return self._weights[id(tensor)]

    def _borrow(self, per_row: int, fixed: int = 0) -> Variable:
        """For this step alone."""
        self._borrowed.append(self.space.take(per_row, fixed))
        return self._borrowed[-1]

    def _stages(self, step: Step, context: Context) -> Sequence[list[Op] | Break]:
        given: list[Argument] = [self._places[value] for value in reads(step)]
        self._places |= {out: self.space.take(out.width) for out in writes(step)}
        places = [self._places[out] for out in writes(step)]
        common, requests = (self._weight, self._borrow), (_STARTS, _SEATS, _REQUESTS)
        match step:
            case Rowwise(ops, _):
                self.instructions.append(code := Instructions(ops, self._places, self._weight))
                return [[Op(rowwise.kernel(), (0, code.address, code.count, _VARIABLES, _TOKENS, _OWN, _OWN_BYTES))]]
            case Product(_, x, parts):
                return linear_stages(parts, given[0], x.dtype, places, _TOKENS, _THREADS, self.sites, *common)
            case ExpertProduct(_, x, choices, part):
                operands = given[0], x.dtype, x.width, given[1], choices.width
                return expert_stages(part, *operands, places[0], _TOKENS, _THREADS, *common)
            case Attend():
                return self._attention(step, given, places[0], context)
            case Convolve(_, _, weight, bias, name):
                tensors = self._weight(weight), 0 if bias is None else self._weight(bias), self._state(name)
                return [[convolve_op(given[0], *tensors, places[0], *requests, weight, context.states(name))]]
            case DeltaRule():
                query, key, value, decay, rate = given
                state, likes = self._state(step.state), (step.decay.width, context.states(step.state))
                return [[delta_rule_op(query, key, value, decay, rate, state, places[0], *requests, *likes)]]
            case Call():
                return [Break(step, [self._places[value] for value in step.inputs], places)]

    def _attention(self, step: Attend, given: list[Argument], out: Variable, context: Context) -> list[list[Op]]:
        number = len(self._shapes)
        self._shapes.append(shape := Shape.of(step.heads, *context.caches[number]))
        keys, values, slots, *plan = (Variable(FIXED + FOR_AN_ATTENTION * number + n) for n in range(FOR_AN_ATTENTION))
        latent = step.query.width > step.heads * shape.key_dim
        extras = self._widened(step.sinks), self._widened(step.slopes)
        scoring = Scoring(step.scale, step.window, step.softcap, step.chunked, *extras, latent)
        write = [] if step.key is None else [write_kv_op([*given[1:], keys, values, slots], _TOKENS, shape)]
        return [[op] for op in (*write, *attention_ops(given[0], keys, values, out, plan, shape, scoring))]

    def _state(self, name: StateName) -> Variable:
        return self.states.setdefault(name, self.space.new_variable())

    def _widened(self, tensor: Tensor | None) -> Argument:
        if tensor is None:
            return 0
        self.widened.append((self.space.new_variable(), tensor))
        return self.widened[-1][0]


def _pieces(stages: list[list[Op] | Break]) -> Iterator[Launches | Break]:
    pending: list[list[Op]] = []
    for stage in (*stages, None):
        if isinstance(stage, list):
            pending.append(stage)
            continue
        if pending:
            yield Launches(pending)
        if stage is not None:
            yield stage
        pending = []
