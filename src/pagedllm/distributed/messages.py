"""What a parent and its workers tell each other, beside plans and results."""

from typing import NamedTuple

from pagedllm.distributed.sharding import Checkpoint
from pagedllm.errors import PagedLLMError
from pagedllm.models.split.links import Traffic
from pagedllm.options import Options


class Setup(NamedTuple):
    checkpoint: Checkpoint
    options: Options
    rank: int
    store: str  # the file through which the ranks meet
    threads: int


class Failure(NamedTuple):
    kind: type[PagedLLMError] | None  # if it is one of ours
    message: str
    traceback: str


class RankReport(NamedTuple):
    weight_bytes: int
    kv_bytes: int
    fused: bool
    traffic: Traffic
    busy_seconds: float  # in steps, less the time spent waiting for another stage
