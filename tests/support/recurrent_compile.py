"""Compiles the recurrent steps' Triton kernels for a chip that is not there, as `triton_compile` does the others."""

import json
import sys

import torch

from pagedllm_kernels.gpu.recurrent import convolve, delta_rule
from triton_compile import Launches, make_batch


def run(chip, dtype, heads, key_dim, value_dim, decays, query_lengths):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    tokens, width = sum(query_lengths), heads * (2 * key_dim + value_dim)
    _, batch = make_batch(query_lengths, offset=len(query_lengths))
    inputs = [empty(tokens, heads * dim) for dim in (key_dim, key_dim, value_dim, decays, 1)]
    with Launches(chip) as launches:
        convolve(empty(tokens, width), empty(width, 1, 4), empty(width), empty(9, width, 4), batch)
        delta_rule(*inputs, empty(9, heads, key_dim, value_dim, dtype=torch.float32), batch)
    return launches.seen


if __name__ == "__main__":
    print(json.dumps([run(chip, getattr(torch, dtype), *rest) for chip, dtype, *rest in json.load(sys.stdin)]))
