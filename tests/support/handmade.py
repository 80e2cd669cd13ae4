"""Programs made by hand, in the forms that the tracer gives. They need no model, so they can have any size."""

import itertools

import torch

from pagedllm_kernels import Adapter, Experts, Linear, Quantisation
from pagedllm_kernels.program import (
    Attend,
    Call,
    Convolve,
    DeltaRule,
    ExpertProduct,
    Load,
    Map,
    Pick,
    Product,
    Program,
    Put,
    Reduce,
    RowOp,
    Rowwise,
    Run,
    Take,
    Top,
    Value,
    reads,
)

TAPS = 4


class Builder:
    def __init__(self, random, dtype):
        """`random(*shape, scale=)` makes a weight."""
        self.random, self.dtype = random, dtype
        self._inputs, self._items, self._numbers = [], [], itertools.count()

    def value(self, width, dtype=None):
        return Value(next(self._numbers), width, dtype or self.dtype)

    def input(self, width, dtype=None):
        self._inputs.append(self.value(width, dtype))
        return self._inputs[-1]

    def add(self, item):
        self._items.append(item)
        return item[0]

    def program(self, *outputs):
        steps = []
        for is_op, items in itertools.groupby(self._items, lambda item: isinstance(item, RowOp)):
            group = tuple(items)
            steps += [Rowwise(group, ())] if is_op else group
        needed = {*outputs, *(value for step in steps for value in reads(step))}
        for place, step in enumerate(steps):
            if isinstance(step, Rowwise):
                steps[place] = step._replace(outs=tuple(op.out for op in step.ops if op.out in needed))
        return Program(tuple(self._inputs), tuple(steps), outputs)

    def map(self, name, *operands, dtype=None):
        (width,) = {each.width for each in operands if isinstance(each, Value)}
        return self.add(Map(self.value(width, dtype), name, operands))

    def load(self, tensor):
        return self.add(Load(self.value(tensor.numel()), tensor))

    def pick(self, sources, runs):
        runs = tuple(Run(*run) for run in runs)
        return self.add(Pick(self.value(sum(run.length for run in runs), sources[0].dtype), tuple(sources), runs))

    def part(self, x, groups, start, step, length):
        """The same columns of each group."""
        return self.pick([x], [(0, first + start, step, length) for first in range(0, x.width, x.width // groups)])

    def join(self, parts, groups=1):
        lengths = [part.width // groups for part in parts]
        return self.pick(
            parts, [(n, group * size, 1, size) for group in range(groups) for n, size in enumerate(lengths)]
        )

    def spread(self, x, times):
        return self.part(x, x.width, 0, 0, times)

    def repeat(self, x, times):
        return self.pick([x], [(0, 0, 1, x.width)] * times)

    def reduce(self, name, x, width=1):
        return self.add(Reduce(self.value(width, torch.float32), name, x))

    def top(self, x, count, groups=1):
        return self.add(Top(self.value(count * groups, torch.int64), x, groups))

    def take(self, x, places, groups=1):
        return self.add(Take(self.value(places.width), x, places, groups))

    def put(self, x, places, values, groups=1):
        return self.add(Put(self.value(x.width), x, places, values, groups))

    def product(self, x, *parts):
        return self.add(Product(tuple(self.value(part.shape[0]) for part in parts), x, parts))

    def call(self, function, *inputs):
        """Its results are like its inputs."""
        return self.add(Call(tuple(self.value(*each[1:]) for each in inputs), inputs, function, "a call"))

    def norm(self, x, groups=1):
        length = x.width // groups
        mean = self.map("mul", self.reduce("sum", self.map("mul", x, x), groups), 1 / length)
        normed = self.map("mul", x, self.spread(self.map("rsqrt", self.map("add", mean, 1e-2)), length))
        weight = self.map("add", self.load(self.random(length, scale=0.3)), 1.0)
        return self.map("mul", normed, self.repeat(weight, groups))

    def rotate(self, x, heads, cos, sin, interleaved=False):
        """It turns as much of each head as `cos` is wide."""
        dim, half = x.width // heads, cos.width // 2
        turning = self.part(x, heads, 0, 1, cos.width)
        low, high = (self.part(turning, heads, n if interleaved else n * half, 1 + interleaved, half) for n in range(2))
        swapped = self.join([self.map("mul", high, -1.0), low], heads * half if interleaved else heads)
        terms = (self.map("mul", each, self.repeat(by, heads)) for each, by in ((turning, cos), (swapped, sin)))
        turned = self.map("add", *terms)
        return (
            turned
            if cos.width == dim
            else self.join([turned, self.part(x, heads, cos.width, 1, dim - cos.width)], heads)
        )

    def softmax(self, x):
        powers = self.map("exp", self.map("sub", x, self.spread(self.reduce("max", x), x.width)))
        return self.map("div", powers, self.spread(self.reduce("sum", powers), x.width))


class Layers(Builder):
    """`shape` has the widths, and a key for each way in which a layer differs from Llama's."""

    def __init__(self, shape, random, dtype):
        super().__init__(random, dtype)
        self.shape, self.states = shape, {}  # the shape and dtype of each

    def build(self, windows):
        shape = self.shape
        hidden = self.input(shape["width"])
        self.cos, self.sin = (self.input(shape.get("turned", shape["head_dim"])) for _ in range(2))
        for window in windows:
            for branch in (self.mixer, self.attention, self.experts if "experts" in shape else self.mlp):
                if branch != self.mixer or "hybrid" in shape:
                    self.window = window
                    result = branch(self.norm(hidden))
                    if "ranks" in shape:
                        (result,) = self.call(lambda whole: [whole.mul_(0.5)], result)
                    hidden = self.map("add", hidden, self.norm(result) if "gemma" in shape else result)
        return self.program(self.norm(hidden))

    def linear(self, columns, depth, bias=False):
        random, rank = self.random, self.shape.get("rank")
        part = Linear(random(columns, depth, scale=depth**-0.5), random(columns) if bias else None)
        if group := self.shape.get("group"):
            codes = random(columns, depth // 2 // self.dtype.itemsize).view(torch.uint8)
            scales = random(columns, depth // group, scale=0.2 * depth**-0.5)
            part = part._replace(weight=codes, quantisation=Quantisation("uint4", columns, depth, scales, group))
        if rank:
            down, up = random(rank, depth, scale=depth**-0.5), random(columns, rank, scale=rank**-0.5)
            part = part._replace(adapters=(Adapter(down, up, 0.5),))
        return part

    def attention(self, x):
        shape = self.shape
        counts, dim = (shape["heads"], shape["kv_heads"], shape["kv_heads"]), shape["head_dim"]
        query, key, value = self.product(x, *(self.linear(count * dim, x.width, "bias" in shape) for count in counts))
        if "gemma" in shape:
            query, key = self.norm(query, counts[0]), self.norm(key, counts[1])
        if "olmo" in shape:
            query, key = self.norm(query), self.norm(key)
        if "unturned" not in shape:
            query = self.rotate(query, counts[0], self.cos, self.sin, "interleaved" in shape)
            key = self.rotate(key, counts[1], self.cos, self.sin, "interleaved" in shape)
        settings = counts[0], self.dtype, 0.2, self.window, shape.get("softcap")
        sinks = self.random(counts[0]) if "sinks" in shape else None
        mixed = self.add(Attend(self.value(query.width), query, key, value, *settings, sinks=sinks))
        return self.product(mixed, self.linear(x.width, mixed.width))[0]

    def mlp(self, x):
        inner = self.shape["inner"]
        if "joined" in self.shape:
            (both,) = self.product(x, self.linear(2 * inner, x.width))
            gate, up = (self.part(both, 1, start, 1, inner) for start in (0, inner))
        else:
            gate, up = self.product(x, self.linear(inner, x.width), self.linear(inner, x.width))
        gate = self.map("gelu_tanh" if "gemma" in self.shape else "silu", gate)
        return self.product(self.map("mul", gate, up), self.linear(x.width, inner))[0]

    def experts(self, x):
        count, chosen, inner = (self.shape[name] for name in ("experts", "chosen", "inner"))
        scores = self.softmax(*self.product(x, Linear(self.random(count, x.width, scale=x.width**-0.5), None)))
        choices = self.top(scores, chosen)
        shares = self.take(scores, choices)
        shares = self.map("div", shares, self.spread(self.reduce("sum", shares), chosen))

        def through(x, columns, depth):
            part = Experts(self.random(count, columns, depth, scale=depth**-0.5), None)
            return self.add(ExpertProduct(self.value(chosen * columns), x, choices, part))

        both = through(x, 2 * inner, x.width)
        gate, up = (self.part(both, chosen, start, 1, inner) for start in (0, inner))
        results = through(self.map("mul", self.map("silu", gate), up), x.width, inner)
        weighted = self.map("mul", results, self.spread(shares, x.width))
        return self.reduce("sum", self.pick([weighted], [(0, n, x.width, chosen) for n in range(x.width)]), x.width)

    def mixer(self, x):
        (heads, dim), name = self.shape["hybrid"], f"mixer{len(self.states)}"
        widths = 3 * heads * dim, heads, heads, heads * dim
        self.states[name, 0], self.states[name, 1] = ((widths[0], TAPS), self.dtype), ((heads, dim, dim), torch.float32)
        mixed, decay, rate, gate = self.product(x, *(self.linear(width, x.width) for width in widths))
        taps = self.random(mixed.width, 1, TAPS, scale=0.5)
        mixed = self.map("silu", self.add(Convolve(self.value(mixed.width), mixed, taps, None, (name, 0))))
        query, key, value = (self.part(mixed, 1, n * gate.width, 1, gate.width) for n in range(3))
        query, key = (self.map("mul", self.norm(each, heads), 0.5 * dim**-0.5) for each in (query, key))
        decay = self.map("exp", self.map("mul", self.map("softplus", decay), -0.2), dtype=torch.float32)
        inputs = query, key, value, decay, self.map("sigmoid", rate)
        result = self.norm(self.add(DeltaRule(self.value(gate.width), *inputs, (name, 1))), heads)
        return self.product(self.map("mul", result, self.map("silu", gate)), self.linear(x.width, gate.width))[0]
