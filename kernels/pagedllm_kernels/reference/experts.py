"""Products with a stack of experts, one expert at a time."""

from torch import Tensor

from pagedllm_kernels.contract import Experts, Linear
from pagedllm_kernels.reference.linear import linear


def expert_linear(x: Tensor, choices: Tensor, part: Experts) -> Tensor:
    count, columns, depth = part.shape
    x, out = x.expand(*choices.shape, depth), x.new_zeros(*choices.shape, columns)
    for expert in set(choices.flatten().tolist()) & set(range(count)):
        weight = part.weight[expert].T if part.transposed else part.weight[expert]
        chosen = choices == expert
        out[chosen] = linear(x[chosen], Linear(weight, None if part.bias is None else part.bias[expert]))
    return out
