"""What a run of the benchmark is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import torch

from pagedllm.devices import is_gpu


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
    LAYERS = "layers"
    GRPO = "grpo"
    IMAGE = "image"
    ADAPTERS = "adapters"
    CARRIED = "carried"
    STREAMERS = "streamers"
    SCORING = "scoring"
    DRAFT = "draft"
    CALLS = "calls"
    FRAMEWORKS = "frameworks"
    HTTP = "http"
    RANKS = "ranks"
    MOE = "moe"
    HYBRID = "hybrid"
    FP8 = "fp8"


class PeerName(StrEnum):
    STOCK = "stock"
    TRANSFORMERS = "transformers"
    OPENVINO = "openvino"
    VLLM = "vllm"
    INVARIANT = "invariant"
    STREAMER = "streamer"
    NONE = "none"


class DtypeName(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


_CPU_LIMIT, _GPU_LIMIT = 600, 30
# Each takes minutes, or a second model.
_ON_REQUEST = (
    WorkloadName.GRPO,
    WorkloadName.IMAGE,
    WorkloadName.ADAPTERS,
    WorkloadName.CARRIED,
    WorkloadName.STREAMERS,
    WorkloadName.SCORING,
    WorkloadName.DRAFT,
    WorkloadName.CALLS,
    WorkloadName.FRAMEWORKS,
    WorkloadName.HTTP,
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
    dtypes: Sequence[str] = ()
    vllm: Path | None = None

    def runs(self, workload: str) -> bool:
        return workload in self.workloads if self.workloads else workload not in _ON_REQUEST

    def compares(self, peer: str) -> bool:
        return not self.peers or peer in self.peers

    def limit_on(self, device: torch.device) -> float:
        return self.limit or (_GPU_LIMIT if is_gpu(device) else _CPU_LIMIT)
