"""Compiles the experts' Triton kernels for a chip that is not there, as `triton_compile` does the others."""

import json
import sys

import torch

from pagedllm_kernels import Experts, gpu
from triton_compile import Launches


def run(chip, dtype, count, chosen, width, inner, transposed, tokens):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    with Launches(chip) as launches:
        for rows, columns, depth in ((1, 2 * inner, width), (chosen, width, inner)):
            weight = empty(count, depth, columns) if transposed else empty(count, columns, depth)
            part = Experts(weight, empty(count, columns) if transposed else None, transposed)
            gpu.expert_linear(empty(tokens, rows, depth), empty(tokens, chosen, dtype=torch.int64), part)
    return launches.seen


if __name__ == "__main__":
    print(json.dumps([run(chip, getattr(torch, dtype), *rest) for chip, dtype, *rest in json.load(sys.stdin)]))
