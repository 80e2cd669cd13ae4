"""Compiles products with typed weights for chips that are not there, at Llama-3-8B's shapes."""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton

from pagedllm_kernels.gpu import matmul
from triton_compile import Launches
from weight_kinds import empty_linear

# The columns of each part, and the depth.
SHAPES = {"qkv": ((4096, 1024, 1024), 4096), "down": ((4096,), 14336), "gated": ((14336, 14336), 4096)}


class Counted(Launches):
    def _compile(self, kernel, grid, *args, **kwargs):
        super()._compile(kernel, grid, *args, **kwargs)
        if cubin := kernel.warmup(*args, grid=grid, **kwargs).asm.get("cubin"):
            weights = kwargs["COLUMNS"] * kwargs["DEPTH"] * (2 if "GELU" in kwargs else 1)
            self.seen[-1]["cost"] = lambda: loop_length(cubin) * 32 * kwargs["num_warps"] / weights


def loop_length(cubin):
    """The machine instructions in the first loop that uses tensor cores."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    for jump in re.finditer(r"BRA.*`\((\.L_x_\d+)\)", text):
        if "MMA" in (body := text[text.index(f"{jump[1]}:") : jump.end()]):
            return body.count(";")
    raise AssertionError("no loop uses tensor cores")


def run(chip, shape, kind, adapters, rows, invariant=False, offset=None, count=False):
    """With an `offset`, rows have adapter numbers, which start there. `count` asks for the instructions a weight."""
    dtype, (columns, depth) = torch.float16 if chip == "sm_75" else torch.bfloat16, SHAPES[shape]
    x = torch.empty(rows, depth, dtype=dtype, device="meta")
    parts = [empty_linear(kind, each, depth, dtype, adapters=adapters) for each in columns]
    numbers = None if offset is None else torch.empty(offset + rows, dtype=torch.int32)[offset:]
    with Counted(chip) as launches:
        if shape == "gated":
            matmul.gated(x, *parts, "silu", invariant, numbers)
        else:
            matmul.project(x, parts, invariant, adapters=numbers)
    return [each | {"cost": each["cost"]() if count else None} for each in launches.seen]


if __name__ == "__main__":
    for line in sys.stdin:
        arguments, options = json.loads(line)
        print(json.dumps(run(*arguments, **options)), flush=True)
