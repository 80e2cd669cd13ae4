"""Putting steps and ops in order, so that products of one input go together, as does all between two steps."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pagedllm_kernels.program import Attend, Product, Program, RowOp, Rowwise, Step, Value, reads, writes


def needed(items: Sequence[Any], outputs: Sequence[Value]) -> list[Any]:
    """Those that the outputs depend on. Attention always counts, since another layer may read its pages."""
    wanted, kept = set(outputs), []
    for item in reversed(items):
        if isinstance(item, Attend) or wanted.intersection(writes(item)):
            wanted.update(reads(item))
            kept.append(item)
    return kept[::-1]


def schedule(items: Sequence[Any], inputs: Sequence[Value], outputs: Sequence[Value]) -> Program:
    """Ops take the even rounds, and steps the odd ones. A step goes as early as it can, and an op as late."""
    operands = [reads(item) for item in items]
    ready, rounds, last_attention = dict.fromkeys(inputs, 0), [], 0
    for item, values in zip(items, operands, strict=True):
        after = max((ready[value] for value in values), default=0)
        turn = after + after % 2 if isinstance(item, RowOp) else after + 1 + after % 2
        if isinstance(item, Attend):  # they take the caches in order
            turn = last_attention = max(turn, last_attention)
        rounds.append(turn)
        ready.update(dict.fromkeys(writes(item), turn))

    end = (max(rounds) + 1) // 2 * 2
    first_read, last_read = dict.fromkeys(outputs, end), dict.fromkeys(outputs, end + 1)
    for index in reversed(range(len(items))):
        if isinstance(items[index], RowOp):
            rounds[index] = first_read[items[index].out] // 2 * 2
        for value in operands[index]:
            first_read[value] = min(rounds[index], first_read.get(value, end))
            last_read[value] = max(rounds[index], last_read.get(value, 0))

    by_round = defaultdict(list)
    for item, turn in zip(items, rounds, strict=True):
        by_round[turn].append(item)
    steps: list[Step] = []
    for turn, group in sorted(by_round.items()):
        if turn % 2:
            steps += _joined(group)
        else:
            steps.append(Rowwise(tuple(group), tuple(op.out for op in group if last_read[op.out] > turn)))
    return Program(tuple(inputs), tuple(steps), tuple(outputs))


def _joined(steps: list[Step]) -> list[Step]:
    products: dict[Value, Product] = {}
    for step in steps:
        if isinstance(step, Product):
            outs, _, parts = products.get(step.x, ((), None, ()))
            products[step.x] = Product(outs + step.outs, step.x, parts + step.parts)
    return [*products.values(), *(step for step in steps if not isinstance(step, Product))]
