"""Where contexts are cut, and which of their segments a step takes in a pass of their own.

Every context is cut at the same positions. Each *segment* has a softmax of its own, and those are merged in order.
Inside one, the softmax advances a *part* at a time. So any thread may take any segment, and a request may take over
from its group after any part, with no change to the bits.
"""

import torch

from pagedllm_kernels.contract import AttentionBatch
from pagedllm_kernels.cpu.simd import compiled
from pagedllm_kernels.cpu.softmax import PART, record_size

_LEAST_SEGMENT = 4 * PART
# Segments double in length after twice so many, and then after each so many. So a long context leaves few records.
_EQUAL_SEGMENTS = 8
_TASKS_PER_THREAD = 3
# With more tokens than this, a request has tasks enough of its own.
_FEW_TOKENS = 16


def _segment_of(position: int) -> int:
    skipped, length = 0, _LEAST_SEGMENT
    while position >= 2 * _EQUAL_SEGMENTS * length:
        skipped, length = skipped + _EQUAL_SEGMENTS, 2 * length
    return skipped + position // length


segment_of = compiled(_segment_of)


@compiled
def segment_start(segment: int) -> int:
    doublings = max(segment // _EQUAL_SEGMENTS - 1, 0)
    return (segment - doublings * _EQUAL_SEGMENTS) * _LEAST_SEGMENT << doublings


class Plan:
    """It serves any layer with no more `heads` and no longer a `value_row`, and keeps alive the records that it names.

    A shared prefix is read once for its whole group. Where there are too few requests to occupy the threads, each
    one's whole context is treated as the prefix of a group of its own, so that it can be split.
    """

    SIZE = 14

    def __init__(self, batch: AttentionBatch, tokens: int, heads: int, kv_heads: int, value_row: int) -> None:
        requests, threads, shared = batch.table_rows.shape[0], torch.get_num_threads(), batch.shared
        tensors = (batch.query_starts, batch.context_lengths, batch.page_table, batch.table_rows)
        self.arguments = [*[tensor.data_ptr() for tensor in tensors], requests, batch.page_table.shape[1]]
        longest = 0
        if shared is not None:
            longest, span = max(shared.lengths.tolist(), default=0) // PART * PART, 1
            # Rows under a window see different parts of a shared prefix, or none of it.
            groups = (*[tensor.data_ptr() for tensor in shared], shared.starts.shape[0] - 1, 0)
        elif threads > 1 and 0 < 2 * requests <= -(-_TASKS_PER_THREAD * threads // kv_heads):
            longest, span = max(batch.context_lengths.tolist()), min(batch.max_query_length, tokens)
            longest *= longest > _LEAST_SEGMENT and span <= _FEW_TOKENS
            groups = (0, 0, 0, requests, requests)
        self.has_prefixes = longest > 0
        if not self.has_prefixes:
            self.arguments += [0] * (self.SIZE - len(self.arguments))
            return
        segments = _segment_of(longest - 1) + 1
        size = requests * span * heads * segments * record_size(value_row)
        self._records = torch.empty(size, dtype=torch.float32, device="cpu")
        self.arguments += [self._records.data_ptr(), span, segments, *groups]
