"""Compiles the Triton kernels for a chip that is not there, through their real launch code.

Run it as a script, without TRITON_INTERPRET: it replaces Triton's driver for good. Each line of its input
is a JSON list of a chip, a layer and a step. It answers each with a line that describes the kernels launched.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass

import torch
import triton
from triton.backends.compiler import GPUTarget

from pagedllm_kernels import AttentionBatch, gpu
from pagedllm_kernels.gpu import tiles

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


@dataclass(frozen=True)
class StandInDriver:
    chip: str

    def get_current_device(self):
        # Triton keeps its compiled kernels, and their target, by device.
        return self.chip

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return TARGETS[self.chip]


def compile_instead_of_launching(chip):
    """From now on a launch only compiles. Returns the list that each compiled kernel is appended to."""
    launched = []

    def launcher(kernel, grid):
        return lambda *args, **kwargs: launched.append(kernel.warmup(*args, grid=grid, **kwargs))

    triton.runtime.driver.set_active(StandInDriver(chip))
    triton.JITFunction.__getitem__ = launcher
    # Every chip here has its tensors on the one device, the CPU.
    tiles._table_for.cache_clear()
    return launched


def run_step(layer, query_lengths=(40, 1), table_width=5, offset=0, heads_first=True, window=None):
    """Launch write_kv and attention. Nothing runs, so only shapes, strides and addresses matter."""
    dtype, requests, tokens = getattr(torch, layer["dtype"]), len(query_lengths), sum(query_lengths)
    kv_heads, key_dim = layer["kv_heads"], layer["key_dim"]
    value_dim = layer.get("value_dim", key_dim)

    def states(heads, dim):
        if heads_first:
            return torch.empty(heads, tokens, dim, dtype=dtype).transpose(0, 1)
        return torch.empty(tokens, heads, dim, dtype=dtype)

    sizes = [offset, requests + 1, requests, tokens, requests * table_width]
    _, starts, lengths, slots, table = torch.empty(sum(sizes), dtype=torch.int32).split(sizes)
    batch = AttentionBatch(starts, lengths, lengths, table.view(requests, table_width), max(query_lengths))
    caches = gpu.new_cache(table_width, kv_heads, 16, key_dim, value_dim, dtype, torch.device("cpu"))
    gpu.write_kv(states(kv_heads, key_dim), states(kv_heads, value_dim), *caches, slots)
    gpu.paged_attention(states(layer["heads"], key_dim), *caches, batch, 0.1, window, layer.get("softcap"))


def resources(kernel):
    """Registers a thread, spilled bytes a thread and shared bytes a program."""
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
            report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    else:
        report = kernel.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)"
    registers, spilled = (int(re.search(pattern, report)[1]) for pattern in patterns)
    return {"registers": registers, "spilled": spilled, "shared": kernel.metadata.shared}


def describe(kernel):
    assembly = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    instructions = sorted(set(re.findall(r"^\s+(?:@\S+ )?([a-z][\w.:]+)", assembly, re.MULTILINE)))
    return {"hash": kernel.hash, "warps": kernel.metadata.num_warps, "instructions": instructions, **resources(kernel)}


if __name__ == "__main__":
    for line in sys.stdin:
        chip, layer, step = json.loads(line)
        launched = compile_instead_of_launching(chip)
        run_step(layer, **step)
        print(json.dumps([describe(kernel) for kernel in launched]), flush=True)
