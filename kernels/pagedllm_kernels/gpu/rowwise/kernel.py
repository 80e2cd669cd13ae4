"""Making a kernel of generated source, and launching it."""

import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from pagedllm_kernels.addresses import cell_of
from pagedllm_kernels.gpu.cells import element_of
from pagedllm_kernels.gpu.rowwise import functions
from pagedllm_kernels.gpu.rowwise.form import Form
from pagedllm_kernels.gpu.rowwise.source import source_of
from pagedllm_kernels.gpu.tiles import tiles_in

GENERATED: list[Any] = []  # every such kernel of this process


class RowKernel:
    """It is always invariant: a token's work has the same order, whatever its place and its neighbours."""

    def __init__(self, form: Form) -> None:
        self._form, self._source = form, source_of(form)
        self._splits = [form.operands.index(value) for value in form.split]
        self._tables: dict[torch.device, Tensor] = {}
        body = "".join(f"    {line}\n" for line in self._source.lines)
        self.text = f"def _rowwise_kernel({', '.join(self._source.parameters)}):\n{body}"
        self.digest = hashlib.sha256(f"{self.text}{self._source.table}".encode()).hexdigest()[:16]
        # Each of these changes with the batch. So does the alignment of a part of a product after one of odd width.
        changing = ["tokens", "slots", *(f"splits{value.number}" for value in form.split)]
        unaligned = [f"x{value.number}" for value in form.split if value.width % 8]
        self._kernel = triton.jit(self._define(), do_not_specialize=changing, do_not_specialize_on_alignment=unaligned)
        GENERATED.append(self._kernel)

    def table_on(self, device: torch.device) -> Tensor | None:
        """The first call for a device copies to it, so it must come before any step."""
        if self._source.table and device not in self._tables:
            self._tables[device] = torch.tensor(self._source.table, dtype=torch.int32, device=device)
        return self._tables.get(device)

    def launch(
        self,
        like: Tensor,
        operands: Sequence[Tensor],
        settings: Sequence[Tensor | float],
        dtypes: Sequence[torch.dtype],
        cache: tuple[Tensor, Tensor] | None = None,
        slots: Tensor | None = None,
    ) -> list[Tensor]:
        """The form's stores, in these dtypes. `like` has a row for each token, on their device."""
        source, tokens = self._source, like.shape[0]
        stores = zip(self._form.stores, dtypes, strict=True)
        outs = [like.new_empty(tokens, value.width, dtype=dtype) for value, dtype in stores]
        with torch.cuda.device_of(like):
            self._kernel[(tiles_in(tokens, source.tokens), source.tiles)](
                tokens,
                like.new_empty(tokens, source.scratch_width, dtype=torch.float32) if source.scratch_width else None,
                self.table_on(like.device) if source.table else None,
                *operands,
                *[operands[place].shape[0] for place in self._splits],
                *outs,
                *settings,
                *((*map(cell_of, cache), slots, element_of(cache[0]), cache[0].shape[2]) if cache else ()),
                num_warps=source.warps,
                enable_fp_fusion=False,  # so that all tokens of a tile round alike
            )
        return outs

    def _define(self) -> Any:
        # Triton reads a function's source through `linecache`, which keeps an entry with no time of change.
        path = f"<pagedllm rowwise {self.digest}>"
        linecache.cache[path] = (len(self.text), None, self.text.splitlines(keepends=True), path)
        names = vars(functions) | {"__name__": f"{__name__}_{self.digest}"}
        exec(compile(self.text, path, "exec"), names)
        return names["_rowwise_kernel"]


@functools.cache
def kernel_of(general: Form) -> RowKernel:
    return RowKernel(general)
