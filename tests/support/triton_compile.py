"""Compiles the Triton kernels for a chip that is not there, through their real launch code.

Run it as a script, without TRITON_INTERPRET: it replaces Triton's driver for good. Each line of its input
is a JSON list of a chip, a kind of work, a layer and a step. It answers each with a line that lists the launches.
"""

import functools
import json
import math
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

from handmade import Layers
from pagedllm_kernels import FP8, AttentionBatch, Layout, Linear, SharedPrefixes, gpu
from pagedllm_kernels.draws import BIASES, DRAW_WIDTH
from pagedllm_kernels.gpu import tiles
from pagedllm_kernels.program import Context

TARGETS = {
    **{f"sm_{arch}": GPUTarget("cuda", arch, 32) for arch in (75, 80, 86, 89, 90, 120)},
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
# A T4, an A100, an RTX 3090, an RTX 4090, an H100, an RTX 5090 and an MI300X.
PROCESSORS = {"sm_75": 40, "sm_80": 108, "sm_86": 82, "sm_89": 128, "sm_90": 132, "sm_120": 170, "gfx942": 304}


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


class Launches(TorchDispatchMode):
    """In this mode a launch only compiles, and PyTorch's products are not computed. It lists both in order."""

    def __init__(self, chip):
        super().__init__()
        self.seen = []
        triton.runtime.driver.set_active(StandInDriver(chip))
        triton.JITFunction.__getitem__ = lambda kernel, grid: functools.partial(self._compile, kernel, grid)
        torch.cuda.get_device_properties = lambda device: SimpleNamespace(multi_processor_count=PROCESSORS[chip])
        # Every chip here has its tensors on the one device, the CPU.
        tiles.chip_of.cache_clear()

    def _compile(self, kernel, grid, *args, **kwargs):
        compiled = kernel.warmup(*args, grid=grid, **kwargs)
        self.seen.append({"name": compiled.name.strip("_").removesuffix("_kernel"), "programs": math.prod(grid)})
        self.seen[-1] |= describe(compiled)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if name in ("mm", "addmm"):
            self.seen.append({"name": "library"})
            return args[-2].new_empty(len(args[-2]), args[-1].shape[1])
        if not (op.is_view or "empty" in name or name in ("_unsafe_view", "promote_types", "fill_")):  # a new cell
            self.seen.append({"name": name})
        return op(*args, **(kwargs or {}))


def make_batch(query_lengths, table_width=5, offset=0, shared=False):
    """Slots and a batch. Nothing runs, so only shapes, strides and addresses matter."""
    requests = len(query_lengths)
    sizes = [offset, requests + 1, requests, sum(query_lengths), requests * table_width, 17]
    _, starts, lengths, slots, table, groups = torch.empty(sum(sizes), dtype=torch.int32).split(sizes)
    prefixes = SharedPrefixes(lengths, lengths, groups) if shared else None
    return slots, AttentionBatch(starts, lengths, lengths, table.view(requests, -1), max(query_lengths), prefixes)


def run_attention(layer, dtype, query_lengths=(40, 1), heads_first=True, window=None, **batch):
    kv_heads, dim, tokens = layer["kv_heads"], layer["head_dim"], sum(query_lengths)

    key_dim = layer.get("key_dim", dim)  # with one of its own, the layer is latent

    def states(heads, dim):
        if heads_first:
            return torch.empty(heads, tokens, dim, dtype=dtype).transpose(0, 1)
        return torch.empty(tokens, heads, dim, dtype=dtype)

    slots, batch = make_batch(query_lengths, **batch)
    caches = gpu.new_cache(5, kv_heads, 16, key_dim, dim, FP8 if layer.get("fp8") else dtype, torch.device("cpu"))
    gpu.write_kv(states(kv_heads, key_dim), states(kv_heads, dim), *caches, slots)
    query = states(layer["heads"], dim + layer.get("key_dim", 0))
    options = {name: torch.empty(layer["heads"]) for name in ("sinks", "slopes") if layer.get(name)}
    gpu.paged_attention(query, *caches, batch, 0.1, window, layer.get("softcap"), chunked="chunked" in layer, **options)


def make_layers(layer, dtype):
    return Layers(layer, lambda *shape, scale=1: torch.empty(shape, dtype=dtype), dtype)


def run_decoder(layer, dtype, query_lengths=(1,), invariant=False, layers=1, **batch):
    made, dim = make_layers(layer, dtype), layer["head_dim"]
    program, layout = made.build([None] * layers), Layout(*make_batch(query_lengths, **batch))
    cache = gpu.new_cache(5, layer["kv_heads"], 16, dim, dim, FP8 if layer.get("fp8") else dtype, torch.device("cpu"))
    states = {name: torch.empty(2, *shape, dtype=kind) for name, (shape, kind) in made.states.items()}
    inputs = [torch.empty(sum(query_lengths), value.width, dtype=dtype) for value in program.inputs]
    gpu.Decoder(program, invariant).run(inputs, Context([layout] * layers, [cache] * layers, layout, states.get))


def run_head(layer, dtype, rows=1, offset=0):
    vocab, width = layer["vocab"], layer["width"]
    gpu.linear(torch.empty(rows, width, dtype=dtype), Linear(torch.empty(vocab, width, dtype=dtype), None))
    draws = torch.empty(offset + rows * DRAW_WIDTH, dtype=torch.int32)[offset:].view(rows, -1)
    tables = torch.empty(rows, vocab + BIASES, dtype=torch.int32), torch.empty(rows, vocab // 8, dtype=torch.uint8)
    gpu.sample(torch.empty(rows, vocab, dtype=dtype), draws, *tables)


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


@functools.cache
def describe(kernel):
    assembly = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    instructions = sorted(set(re.findall(r"^\s*(?:@\S+ )?([a-z][\w.:]+)", assembly, re.MULTILINE)))
    return {"hash": kernel.hash, "warps": kernel.metadata.num_warps, "instructions": instructions, **resources(kernel)}


if __name__ == "__main__":
    for line in sys.stdin:
        chip, work, layer, step = json.loads(line)
        run = {"attention": run_attention, "decoder": run_decoder, "head": run_head}[work]
        with Launches(chip) as launches:
            run(layer, getattr(torch, layer["dtype"]), **step)
        print(json.dumps(launches.seen), flush=True)
