"""Planning a step's attention: which starts of contexts get a pass of their own, and in how many segments."""

import math

import torch

from pagedllm_kernels.contract import AttentionBatch, SharedPrefixes

_TASKS_PER_THREAD = 3
_LEAST_SEGMENT = 128
_MOST_SEGMENTS = 32
# With more rows than this, a request has tasks enough of its own.
_FEW_ROWS = 16
# A row's partial result is its sums, and then a cache line for its peak and its mass.
PARTIAL_EXTRA = 16


class Plan:
    """It keeps alive what its `arguments` point to.

    A shared prefix is read once for its whole group. Where there are too few requests to occupy the threads, each
    one's past is treated as the prefix of a group of its own, so that it can be split.
    """

    SIZE = 13

    def __init__(
        self, batch: AttentionBatch, tokens: int, heads: int, kv_heads: int, value_row: int, invariant: bool
    ) -> None:
        requests, threads = len(batch.table_rows), torch.get_num_threads()
        tensors = (batch.query_starts, batch.context_lengths, batch.page_table, batch.table_rows)
        self.arguments = [*(tensor.data_ptr() for tensor in tensors), requests, batch.page_table.shape[1]]
        prefixes, groups, wanted = (
            None if invariant else batch.shared,
            0,
            math.ceil(_TASKS_PER_THREAD * threads / kv_heads),
        )
        if prefixes is not None:
            groups = int(prefixes.starts.diff().count_nonzero())
        elif not invariant and threads > 1 and 0 < 2 * requests <= wanted and _is_long_and_thin(batch):
            order = torch.arange(requests + 1, dtype=torch.int32, device="cpu")
            prefixes, groups = SharedPrefixes(batch.context_lengths - batch.query_starts.diff(), order, order), requests
        self.has_prefixes = groups > 0
        if prefixes is None or not groups:
            self.arguments += [0] * 7
            return
        segments = max(
            1, min(math.ceil(wanted / groups), int(prefixes.lengths.max()) // _LEAST_SEGMENT, _MOST_SEGMENTS)
        )
        partials = torch.empty(tokens * heads * segments, value_row + PARTIAL_EXTRA, dtype=torch.float32, device="cpu")
        self._tensors = (*prefixes, partials)
        # Rows under a window see different parts of a shared prefix, or none of it.
        listed = len(prefixes.starts) - 1
        counts = listed, 0 if prefixes is batch.shared else listed
        self.arguments += [*(tensor.data_ptr() for tensor in self._tensors), segments, *counts]


def _is_long_and_thin(batch: AttentionBatch) -> bool:
    return batch.max_query_length <= _FEW_ROWS and max(batch.context_lengths.tolist()) >= 2 * _LEAST_SEGMENT
