"""The figures that the benchmark holds pagedllm to."""

from typing import NamedTuple

import torch

from pagedllm.bench import cpu


class Target(NamedTuple):
    ratio: float
    at_most: bool = False  # the ratio is of times, not of speeds

    def verdict(self, found: float | None) -> str:
        if found is None:
            return "not measured"
        return "met" if (found <= self.ratio if self.at_most else found >= self.ratio) else "missed"


def _at_most(**ratios: float) -> dict[str, Target]:
    return {name: Target(ratio, at_most=True) for name, ratio in ratios.items()}


# Times as fast as stock.
OVER_STOCK = {"moe": Target(2), "hybrid": Target(2), "grpo": Target(5)}

# Multiples of our own time on Llama.
_DENSE = ("Phi-3", "OLMo 2", "Granite", "SmolLM3", "GLM-4", "Cohere 2", "EXAONE 4", "GPT-NeoX")
LAYERS = _at_most(**dict.fromkeys(_DENSE, 1.15), **{"Qwen3-MoE": 1.3, "Qwen3.5": 1.3}, LoRA=1.2, int8=0.5, NF4=0.5)
GPU_LAYERS = _at_most(LoRA=1.15, NF4=0.5)

# Times as fast as stock, or multiples of the time without the cache or the streamers.
EVERYDAY = {"image": Target(5), "scoring": Target(5), **_at_most(carried=1.1, streamers=1.1)}

# The share of `LLM.chat`'s throughput that streaming clients get.
HTTP = Target(0.9)


def over_openvino(workload: str, dtype: torch.dtype) -> Target:
    if dtype == torch.bfloat16 and cpu.has_amx():
        return Target({"single": 1.2, "mixed": 1.4, "shared": 4}[workload])
    return Target({"single": 1.05, "mixed": 1.05, "shared": 4}[workload])
