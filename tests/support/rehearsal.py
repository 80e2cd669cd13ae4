"""Rehearses a model's trials for an H100 that is not there, and then looks for a step that would still compile.

Run it as a script, without TRITON_INTERPRET.
"""

import functools
import itertools
import json
from types import SimpleNamespace

import torch
import triton

import triton_compile
from pagedllm_kernels.selfcheck import choice, compiling
from pagedllm_kernels.selfcheck.needs import AttentionShape, Needs, StateForm

CPU, DTYPE = torch.device("cpu"), torch.float16
LAYER = {"width": 512, "inner": 1024, "heads": 8, "kv_heads": 2, "head_dim": 64}
KINDS = [LAYER, {**LAYER, "experts": 8, "chosen": 2, "hybrid": (4, 32)}]
STEPS = [[1], [1] * 16, [1] * 40, [1] * 256, [100, 1], [512], [700], [700, 1, 1], [8192], [4096, 4096]]

triton.runtime.driver.set_active(triton_compile.StandInDriver("sm_90"))
torch.cuda.get_device_properties = lambda device: SimpleNamespace(multi_processor_count=132)
# Nothing is computed, and half precision is slow on a CPU.
torch.nn.functional.linear = lambda x, weight, bias=None: x.new_empty(len(x), len(weight))
compiled = []
triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: compiled.append(fn.name)

made = [triton_compile.make_layers(kind, DTYPE) for kind in KINDS]
programs = [each.build([None]) for each in made]
states = {name: StateForm(*form) for each in made for name, form in each.states.items()}
shape = AttentionShape(CPU, DTYPE, 8, 2, 64, 64, 64, 16)
compiling.compile_for(choice._trials(Needs(attention=[shape], own_layers=[shape], programs=programs, states=states)))
ahead = compiled.copy()

triton.JITFunction.__getitem__ = lambda kernel, grid: functools.partial(kernel.warmup, grid=grid)
for lengths in STEPS:
    triton_compile.run_attention(LAYER, DTYPE, lengths)
    for kind, shared in itertools.product(KINDS, (False, True)):
        triton_compile.run_decoder(kind, DTYPE, lengths, shared=shared, offset=1)
print(json.dumps([ahead, compiled[len(ahead) :]]))
