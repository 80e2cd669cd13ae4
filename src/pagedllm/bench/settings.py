"""What a run of the benchmark is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path


class WorkloadName(StrEnum):
    SINGLE = "single"
    MIXED = "mixed"
    SHARED = "shared"
    ARRIVALS = "arrivals"
    RAG = "rag"
    QUOTES = "quotes"
    UNMATCHED = "unmatched"
    CHAT = "chat"
    HOST = "host"
    STARTUP = "startup"
    DRAFT = "draft"
    CALLS = "calls"
    FRAMEWORKS = "frameworks"
    RANKS = "ranks"
    MOE = "moe"
    HYBRID = "hybrid"
    FP8 = "fp8"


class PeerName(StrEnum):
    STOCK = "stock"
    TRANSFORMERS = "transformers"
    OPENVINO = "openvino"
    VLLM = "vllm"
    BFLOAT16 = "bfloat16"
    INVARIANT = "invariant"
    STREAMER = "streamer"
    NONE = "none"


# Each takes minutes, or a second model.
_ON_REQUEST = (
    WorkloadName.DRAFT,
    WorkloadName.CALLS,
    WorkloadName.FRAMEWORKS,
    WorkloadName.RANKS,
    WorkloadName.MOE,
    WorkloadName.HYBRID,
    WorkloadName.FP8,
)


@dataclass(frozen=True)
class Settings:
    model: str | None = None
    workloads: Sequence[str] = ()
    peers: Sequence[str] = ()
    repeats: int = 1
    limit: float | None = None
    openvino: Path | None = None
    output: Path | None = None

    def runs(self, workload: str) -> bool:
        return workload in self.workloads if self.workloads else workload not in _ON_REQUEST

    def compares(self, peer: str) -> bool:
        return not self.peers or peer in self.peers
