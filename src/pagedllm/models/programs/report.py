"""What became of a model's layers, in words. It is plain data, since another process may hold the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pagedllm_kernels.program import (
    Attend,
    Call,
    Convolve,
    DeltaRule,
    ExpertProduct,
    Map,
    Product,
    Reduce,
    Rowwise,
    Step,
)

_WORDS = {Attend: "attention", Convolve: "convolution", DeltaRule: "gated delta rule", ExpertProduct: "experts"}


@dataclass(frozen=True)
class Report:
    programs: Sequence[tuple[Sequence[str], Sequence[str]]] = ()  # for each kind of layer, its names and its steps
    in_torch: Mapping[str, str] = field(default_factory=dict)  # why, by the name of a fused layer's op or module
    unfused: Mapping[str, str] = field(default_factory=dict)  # why, by the layer's name
    around: Sequence[str] = ()  # the modules outside the layers that the kernels cannot run

    def gaps(self) -> list[str]:
        """A clause for each part that is left to torch."""
        return [
            *(f"{name} is not fused, as {why}" for name, why in self.unfused.items()),
            *(f"{name} is left to torch" for name in (*self.in_torch, *self.around)),
        ]

    def lines(self) -> list[str]:
        lines = []
        for names, steps in self.programs:
            lines += [f"{_some(names)}:", *(f"  {step}" for step in steps)]
        for reason in dict.fromkeys(self.unfused.values()):
            lines.append(
                f"{_some([name for name, why in self.unfused.items() if why == reason])}: not fused, as {reason}"
            )
        return lines + [f"{name}: left to torch" for name in self.around]


def describe(step: Step) -> str:
    match step:
        case Rowwise(ops, _):
            names = (op.name for op in ops if isinstance(op, Map | Reduce) and op.name != "copy")
            return f"on each token alone: {', '.join(dict.fromkeys(names)) or 'copy'}"
        case Product(_, x, parts):
            kinds = (
                f"{part.shape[0]}"
                + " quantised" * (part.quantisation is not None)
                + " with adapters" * bool(part.adapters)
                for part in parts
            )
            return f"product: {x.width} to {', '.join(kinds)}"
        case Call(_, _, _, name):
            return f"left to torch: {name}"
    return _WORDS[type(step)]


def _some(names: Sequence[str]) -> str:
    return names[0] + f" and {len(names) - 1} more" * (len(names) > 1)
