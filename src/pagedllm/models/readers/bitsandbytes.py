"""bitsandbytes' NF4 and FP4. Its int8 also quantises the inputs, so it is not read."""

from typing import Any

from pagedllm.models.readers.common import Reading, is_class, quantised
from pagedllm_kernels import Quantisation, ScaleCodes


def read(module: Any) -> Reading | None:
    if not is_class(module, "bitsandbytes", "Linear4bit", "LinearNF4", "LinearFP4"):
        return None
    state = getattr(module.weight, "quant_state", None)
    if state is None or state.quant_type not in ("nf4", "fp4") or getattr(state, "packing_format_for_cpu", False):
        return None
    if tuple(state.shape) != (module.out_features, module.in_features) or state.code is None:
        return None
    if state.nested and state.state2.blocksize != 256:
        return None
    nested = ScaleCodes(state.state2.code, state.state2.absmax, state.offset) if state.nested else None
    columns, depth = state.shape
    kind = Quantisation("table4", columns, depth, state.absmax, state.blocksize, table=state.code, scale_codes=nested)
    return quantised(module.weight, module.bias, kind, autocasts=False)
